"""Platforms, racks, slots, spares and placement: rules with no clock, socket or torch."""
