"""What this machine offers, and checks of its health."""
