"""All that touches ComfyUI's sampler and models. docs/architecture.md shows the layers."""
