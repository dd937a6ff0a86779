"""What both the benchmarks and the tests set up."""
