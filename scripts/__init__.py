"""Tools for developers. A package, so that the benchmarks can import one another."""
