"""Platforms, racks and slots, and which replica runs where."""
