"""The ways to sum a bucket over a group."""
