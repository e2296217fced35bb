"""Many runs, on one ComfyUI or on one for each device of a Ray cluster."""
