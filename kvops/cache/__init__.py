"""KVCache (tokens and lengths) over its storage (bytes and growth)."""
