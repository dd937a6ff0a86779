"""Running a sweep: what runs when, the verdicts, the store."""
