"""What we need of torch: devices, process groups, the compiler and private calls."""
