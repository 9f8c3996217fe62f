"""Continuous batching: options, requests, the scheduler, the passes on pages, and the sampler."""
