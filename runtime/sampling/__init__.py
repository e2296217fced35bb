"""The plan on a MODEL, and one sampling run. Knows no speed-up by name."""
