"""Time axes, cycles and folding."""
