"""The soak: real jobs under thousands of mixed faults."""
