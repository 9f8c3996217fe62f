"""Replacement forwards. Each file says which modules it matches, on evidence."""
