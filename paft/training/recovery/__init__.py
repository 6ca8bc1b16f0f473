"""Heals, saves and restores of the training state."""
