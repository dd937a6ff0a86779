"""This machine and its files. Imports neither torch nor Ray."""
