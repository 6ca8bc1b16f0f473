"""The launcher of one host: its coordinator, its fork server, its workers and health checks."""
