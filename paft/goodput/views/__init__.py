"""A run's accounts and status as text, a page or metrics."""
