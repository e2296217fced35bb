"""How a worker holds a model's weights."""
