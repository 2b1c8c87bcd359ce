"""The evidence of one forward call, and the watchers that collect it."""
