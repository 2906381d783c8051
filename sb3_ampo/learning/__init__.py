"""What updates are made of: replay, heads, step control, fitting and cloning."""
