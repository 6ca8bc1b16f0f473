"""The measures behind scripts/bench."""
