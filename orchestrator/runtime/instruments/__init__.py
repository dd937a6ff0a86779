"""What is measured beside the step time, in passes of its own."""
