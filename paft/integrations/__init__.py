"""Adapters for trainers that own their loop. Each imports its library, and `paft` imports none."""
