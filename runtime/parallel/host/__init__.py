"""What runs in ComfyUI's own process."""
