"""What a run records, and how that reaches the log, the page and the report file."""
