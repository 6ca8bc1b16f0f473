"""Fault injection: the kinds of fault, their effects, and ``paft chaos``."""
