"""From a stored checkpoint to live state."""
