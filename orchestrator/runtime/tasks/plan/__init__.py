"""A step on fake tensors, for `plan`."""
