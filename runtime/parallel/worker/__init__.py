"""What runs in each worker."""
