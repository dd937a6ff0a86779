"""Which trials to run: a whole grid, the largest that fits, or a tuned few."""
