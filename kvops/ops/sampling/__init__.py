"""Operations on rows of logits, for the engine in `kvops.hf`.

- sample.py: drawing a token from each row, with that row's penalties and filters.
- score.py: the log-probabilities of given tokens.
- reference.py: both in plain torch.
"""
