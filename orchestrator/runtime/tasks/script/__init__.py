"""The tasks of workload=script."""
