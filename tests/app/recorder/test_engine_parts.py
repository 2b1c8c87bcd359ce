"""The parts of a fused layer in a flattened batch are those of transformers' layer."""

import numpy as np
import torch
from torch import nn

from genscope.adapters.vllm.parts import VllmParts
from genscope.capture.attention.parts import PartReader


class SiluAndMul(nn.Module):
    def forward(self, both):
        gate, up = both.chunk(2, -1)
        return nn.functional.silu(gate) * up


class Fused(nn.Module):
    """As vLLM writes an MLP, with the addition before it left undone."""

    def __init__(self, mlp):
        super().__init__()
        weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        both = nn.Linear(*weight.T.shape, bias=False)
        both.weight, both.output_partition_sizes = nn.Parameter(weight), [len(weight) // 2] * 2
        self.mlp = nn.ModuleDict(dict(gate_up_proj=both, act_fn=SiluAndMul(), down_proj=mlp.down_proj))

    def forward(self, positions, hidden, residual):
        return nn.Sequential(*self.mlp.values())(hidden + residual)


def test_each_request_has_the_parts_of_its_last_position(load):
    mlp = load("llama").model.layers[0].mlp
    layer, (hidden, residual) = Fused(mlp), torch.randn(2, 6, mlp.hidden_size)
    reader = VllmParts([0, 3, 5], [layer])  # the last position is padding
    layer(torch.arange(6), hidden, residual)
    reader.stop()
    ours = reader.summaries()[0]

    given, reader = (hidden + residual)[[2, 4], None], PartReader(2, 1, reads_inlets=True)
    reader.around(0, nn.ModuleDict(dict(mlp=mlp)), given, lambda: mlp(given))
    theirs = reader.summaries()[0]

    shared = [name for name in ours.names if name in theirs.names]
    assert shared == ["<input>", "mlp.gate_proj", "mlp.up_proj", "the activation in mlp", "mlp.down_proj"]
    for name in shared:
        pair = [each.summaries[each.names.index(name)] for each in (ours, theirs)]
        np.testing.assert_allclose(*pair, atol=1e-4)
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules())
