"""A server's reference. It runs once the program has ended, in a process of its own, on what the trace holds."""
