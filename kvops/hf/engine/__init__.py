"""Continuous batching: requests that come and go, each with its own options."""
