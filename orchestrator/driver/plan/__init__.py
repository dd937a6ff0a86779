"""`plan`: from a traced step and some hardware to its time and memory, with no GPU."""
