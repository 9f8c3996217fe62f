"""CUDA graphs over KV caches.

- graph.py: `graphed` and `GraphCache`, which decide when to warm up, to capture and to replay.
- capture.py: the capture itself, with its streams and memory pools.
- replay.py: the protocol by which a cache keeps its host state in step with replays.
"""
