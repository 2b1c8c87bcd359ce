import sys
from contextlib import nullcontext

import torch
from triton import language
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


class Index(int):
    """The interpreter counts loops with Python's integers, which the kernels cast as they would a tensor."""

    def to(self, dtype):
        return self


def look_up_late(module):
    """The interpreter swaps Triton's functions as a kernel starts, which misses those that a module has imported."""
    for name in {"exp", "exp2", "log", "log2"} & vars(module).keys():
        setattr(module, name, lambda values, name=name: getattr(language, name)(values))


class HostWorker(cpu_worker.CPUWorker):
    def init_device(self):
        autotuner.Autotuner.run = launch_untuned
        interpreter.InterpretedFunction.run = launch_guarded
        torch.accelerator.device_index = nullcontext
        torch.cuda.get_device_capability = lambda *_: (8, 0)
        super().init_device()

    def load_model(self, *args, **kwargs):
        super().load_model(*args, **kwargs)
        for name in [each for each in sys.modules if "flash_linear_attention" in each]:
            look_up_late(sys.modules[name])
            sys.modules[name].range = lambda *bounds: map(Index, range(*bounds))

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
