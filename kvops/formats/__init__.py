"""How tensors, vectors, descriptors, pages and recurrent states lie in memory."""
