"""`generate` with transformers' own results, on dense or paged rows; and the engine's padded batches."""
