"""Pages that the caller manages: writing tokens to them, and copying them. Attention reads them."""
