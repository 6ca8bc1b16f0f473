"""The launcher of one host: fork server, health checks and fault injection."""
