"""Accounting of a run's time, and the views of it."""
