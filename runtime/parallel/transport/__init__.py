"""How commands reach the workers."""
