"""Auto Cache's default policy. Read `policy.py` for the symbols, and then `debt.py`."""
