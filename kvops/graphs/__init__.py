"""CUDA graphs: the cache of graphs, their capture, and the protocol between a replay and a KV cache."""
