"""transformers' continuous batching, which is recorded as a server is."""
