"""The stored format, and the folder that holds it. Needs no torch."""
