"""The steps that verification compares with the reference."""
