"""What one would use instead of our models, for `compare` to measure beside them."""
