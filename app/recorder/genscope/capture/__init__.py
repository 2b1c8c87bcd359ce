"""Collects raw evidence while a model runs, from any PyTorch decoder. What the evidence means is left to `analyse`."""
