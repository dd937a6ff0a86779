"""One trial: its runs, its verdict, and the row that they make."""
