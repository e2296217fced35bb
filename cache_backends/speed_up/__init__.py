"""Speed Up: chooses the cheapest way of sampling that keeps a fidelity, from measured trials."""
