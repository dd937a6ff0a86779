"""The step of each capture mode."""
