"""transformers, from 4.44 on."""
