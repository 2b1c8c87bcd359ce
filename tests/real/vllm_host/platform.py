import torch
from vllm.platforms import cpu, interface
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def nothing(*args, **kwargs):
    return None


class HostPlatform(cpu.CpuPlatform):
    """vLLM's CPU platform, but known as another, since its layers call compiled kernels wherever they find that one."""

    _enum = interface.PlatformEnum.OOT
    import_kernels = register_triton_kernel_overrides = staticmethod(nothing)

    @staticmethod
    def get_attn_backend_cls(*args, **kwargs):
        return AttentionBackendEnum.TRITON_ATTN.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        vllm_config.parallel_config.worker_cls = "vllm_host.worker.HostWorker"


torch.ops._C.init_cpu_memory_env = nothing
torch.accelerator.empty_host_cache = nothing
