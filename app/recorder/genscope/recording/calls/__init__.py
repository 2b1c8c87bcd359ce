"""Follows the program's calls, and turns those of a decoder into steps."""
