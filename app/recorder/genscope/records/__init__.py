"""The trace's records, and their writer. Nothing here imports torch."""
