"""Turning recordings into graphs, and replaying them."""
