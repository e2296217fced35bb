"""Learning: what trials have shown of a model, and which way of sampling that supports."""
