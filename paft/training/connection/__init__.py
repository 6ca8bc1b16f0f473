"""A rank's lines to its coordinator, its launcher and its peers."""
