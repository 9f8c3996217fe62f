"""Many requests on one model: `generate_batch` and `generate_as_completed`."""
