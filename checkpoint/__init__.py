"""Asynchronous delta checkpoints."""
