"""Laying a model out over ranks. builder.py holds the order in which it is done."""
