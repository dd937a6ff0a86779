"""Tracing a step on hollow tensors, for `plan`."""
