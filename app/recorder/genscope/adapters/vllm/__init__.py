"""vLLM: its model runner, the metadata of its kernels, and its requests."""
