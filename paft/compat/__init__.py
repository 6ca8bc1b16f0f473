"""Every patch and private name of torch and the C library."""
