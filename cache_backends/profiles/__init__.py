"""Learned profiles: Auto Cache with forecasts that were fitted to the model's own runs."""
