"""Where tasks run: gangs on Ray, or plain processes for a plan."""
