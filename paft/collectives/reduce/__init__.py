"""A step's gradients, from the backward pass to their sum."""
