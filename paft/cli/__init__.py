"""The paft command."""
