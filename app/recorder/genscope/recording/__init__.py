"""One recording from start to end."""
