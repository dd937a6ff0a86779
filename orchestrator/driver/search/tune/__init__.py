"""`tune`: the best configuration from a few of them."""
