"""KVCache: one layer's keys and values as dense tensors, [batch, heads, tokens, head_dim]."""
