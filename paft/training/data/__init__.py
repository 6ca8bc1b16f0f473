"""Where a step's microbatches come from."""
