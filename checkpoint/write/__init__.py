"""From a staging buffer to a committed checkpoint. Needs no torch."""
