"""transformers' own behaviour, token for token and seed for seed, on dense or paged rows."""
