"""Facts about a model: whether its code is trusted, whether it changed, and transformers' private names."""
