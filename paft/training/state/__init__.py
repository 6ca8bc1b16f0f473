"""What a job's state is, and how it stays alike on all replicas."""
