"""What users call: the engine, and the batch calls, the manager and `score` that drive it."""
