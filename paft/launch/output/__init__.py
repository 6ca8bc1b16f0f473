"""The launcher's terminal and its workers' logs."""
