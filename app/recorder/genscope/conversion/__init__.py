"""Reads GGUF files with the makers' package, holds them to their checkpoints, and turns them back into checkpoints."""
