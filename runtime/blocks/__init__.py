"""Reaching a model's blocks, in ComfyUI's process or in a worker."""
