"""Connecting to Ray, reserving gangs, and the agent on each node."""
