"""The coordinator service and its clients, which carry the protocol's messages."""
