"""Gives a Python program right values under the stand-in, whose kernels do nothing.

Each op runs as it would on a GPU, so its launches, copies and waits are real. The CPU then computes it in the
same memory.
"""

import ctypes

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

STAND_IN = ctypes.CDLL("libcuda.so.1")
CPU = torch.device("cpu")


def is_there(value):
    return (
        value.is_cuda if isinstance(value, torch.Tensor) else isinstance(value, torch.device) and value.type == "cuda"
    )


def on_host(value):
    if not is_there(value):
        return value
    if isinstance(value, torch.device):
        return CPU
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    storage = value.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


def sizes_its_output(op, args):
    if op is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


class Arithmetic(TorchDispatchMode):
    """A bad index is a device-side assert, of which the host learns at once or at its next wait."""

    def __init__(self, asserts_at_once=False):
        super().__init__()
        self._asserts_at_once, self._has_asserted = asserts_at_once, False
        # These have no twin on the CPU.
        torch.backends.cudnn.enabled = False
        for name in ("flash", "mem_efficient", "cudnn"):
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        there = [each for each in tree_leaves((args, kwargs)) if is_there(each)]
        if there and op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode these come whole, and one that is called a view may copy
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if not there or op.is_view or self._has_asserted or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op is torch.ops.aten.copy_.default and args[0].is_pinned() and args[1].is_contiguous():
            return op(*args, **kwargs)  # the stand-in makes this copy itself
        if sizes_its_output(op, args):
            result = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
            return tree_map(lambda each: each.to(there[0].device), result)  # which waits, as the op does
        result = op(*args, **kwargs)
        try:
            values = op(*tree_map(on_host, args), **tree_map(on_host, kwargs))
        except (IndexError, RuntimeError) as error:
            if "out of" not in str(error):
                raise
            self._has_asserted = True
            STAND_IN.standInAssert(self._asserts_at_once)
            return result
        if not any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
            return values
        for made, value in zip(tree_leaves(result), tree_leaves(values), strict=True):
            if made is not None and made.shape == value.shape and made.data_ptr() != value.data_ptr():
                on_host(made).copy_(value)
        return result
