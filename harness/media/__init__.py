"""Reading the pictures, videos and sounds that ComfyUI saves."""
