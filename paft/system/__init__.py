"""What every process of paft needs from the operating system, and what it does without it."""
