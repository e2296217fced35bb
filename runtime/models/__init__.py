"""The only code that knows a model's insides."""
