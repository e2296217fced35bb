"""Carries out a sampling run: passes it through the methods, and records what happens."""
