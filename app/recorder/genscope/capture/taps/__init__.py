"""The ways to observe Python code and torch's calls without changing what they do."""
