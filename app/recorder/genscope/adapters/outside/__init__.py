"""Runs a checkpoint in transformers, in a process of its own, where nothing that the program has patched reaches it."""
