"""Sampling tokens from logits, and scoring given tokens."""
