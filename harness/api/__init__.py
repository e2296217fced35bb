"""Talking to a running ComfyUI."""
