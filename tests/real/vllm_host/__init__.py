"""Runs vLLM's ordinary wheel without a GPU or a compiled kernel: Triton interprets its kernels."""


def platform_class():
    """vLLM calls this while it is still being imported."""
    return f"{__name__}.platform.HostPlatform"
