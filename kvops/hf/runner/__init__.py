"""Runs one forward pass of a model, eagerly or as a CUDA graph. Nothing here knows about requests."""
