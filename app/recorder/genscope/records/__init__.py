"""Typed records, and their writer. docs/trace-format.md describes every field. Nothing here imports torch."""
