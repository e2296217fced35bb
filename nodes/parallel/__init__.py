"""The loaders that spread a model or a VAE over several devices."""
