"""Sums: the strided sum, and checksums of tensors' bytes."""
