"""Prepares model calls for the workers: splits CFG, carries caches, refuses what cannot go."""
