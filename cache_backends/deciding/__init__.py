"""Deciding: what is known of a model, and how Speed Up samples its next picture."""
