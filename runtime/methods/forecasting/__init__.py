"""Lets a step policy answer a sampler. Auto Cache and both learning nodes do so."""
