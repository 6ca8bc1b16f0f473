"""Staging buffers and snapshots in host memory."""
