"""Help for particular kinds of model. Each adapter says what it supports before anything runs."""
