"""PagedCache: page tables and prefixes (pure Python), pools (bytes), and the steps that tie them."""
