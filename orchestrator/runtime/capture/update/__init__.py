"""All that follows backward: unscaling, clipping and the optimizer."""
