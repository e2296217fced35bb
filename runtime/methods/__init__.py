"""One adapter for each speed-up, between its algorithm and a sampling run."""
