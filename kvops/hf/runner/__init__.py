"""One forward pass, eager or replayed. It knows no request."""
