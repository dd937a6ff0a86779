"""The kinds of run that the driver asks of a rank."""
