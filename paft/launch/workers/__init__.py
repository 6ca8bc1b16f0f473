"""The processes that a launcher forks."""
