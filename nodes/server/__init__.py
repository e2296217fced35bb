"""What the pack adds to ComfyUI's web server."""
