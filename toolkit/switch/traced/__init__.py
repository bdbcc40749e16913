"""A model's own decode step, traced once and then replayed."""
