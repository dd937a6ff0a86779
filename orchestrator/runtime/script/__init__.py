"""Runs a training script unchanged, watches its loop, and applies settings from outside."""
