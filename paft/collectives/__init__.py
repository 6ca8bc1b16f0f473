"""Abortable groups between replicas, gradient reduction and state transfer."""
