"""One forward pass of the whole model, which tells a layout what it may split and where."""
