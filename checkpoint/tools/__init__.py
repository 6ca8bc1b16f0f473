"""What the `paft checkpoint` commands do."""
