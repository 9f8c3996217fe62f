"""KVCache: one layer's keys and values as a rectangle, [batch, heads, tokens, head_dim]."""
