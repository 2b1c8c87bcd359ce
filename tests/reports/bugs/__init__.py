"""Public bug reports, made again. Each module holds one kind of bug."""
