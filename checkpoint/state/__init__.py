"""Live objects as tensors and plain values, and back."""
