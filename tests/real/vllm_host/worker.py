from contextlib import nullcontext

import torch
from triton.runtime import autotuner, interpreter
from vllm.v1.worker import cpu_worker


def launch_untuned(tuner, *args, **kwargs):
    """Tuning times each configuration on a GPU."""
    return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())


def launch_guarded(kernel, *args, grid, launch=interpreter.InterpretedFunction.run, **kwargs):
    """The interpreter shows a grid's function the kernel's own arguments, and one of vLLM's writes to them."""

    def sizes(arguments):
        return grid({**arguments})

    return launch(kernel, *args, grid=sizes if callable(grid) else grid, **kwargs)


class HostWorker(cpu_worker.CPUWorker):
    def init_device(self):
        autotuner.Autotuner.run = launch_untuned
        interpreter.InterpretedFunction.run = launch_guarded
        torch.accelerator.device_index = nullcontext
        torch.cuda.get_device_capability = lambda *_: (8, 0)
        super().init_device()

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
