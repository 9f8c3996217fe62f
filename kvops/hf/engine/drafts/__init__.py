"""Speculative decoding that changes no token: a *round* gives each request its last token and some drafts.

- drafter.py runs a round: it asks the sources for offers, has the best one drafted, and checks the drafts.
- source.py says what a source is. lookup.py finds drafts in earlier text, through the table in ngrams.py.
  sparse.py lets the model draft for itself, on a small part of its cache.
- budget.py chooses how many drafts each request gets, by the estimates in costs.py. allowance.py limits
  the looks that find none.
- setting.py has the argument `drafts`.

The sampler draws at every drafted position, and decides which drafts are accepted.
"""
