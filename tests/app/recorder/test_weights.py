"""How many bytes of weights a recording says that a model has."""

import pytest
from programs import generate
from torch import nn


@pytest.mark.parametrize("tie", ["none", "parameter", "data", "layers"])
def test_tied_weights_count_once(load, record, tie):
    model = load("llama")
    table, layers = model.model.embed_tokens.weight, model.model.layers
    heads = {"parameter": table, "data": nn.Parameter(table.data)}
    model.lm_head.weight = heads.get(tie, nn.Parameter(table.clone()))
    if tie == "layers":
        layers[1].mlp = layers[0].mlp
    info = record(model, generate).models[0]
    held = [
        *info["embedding_weights"],
        *info["head_weights"],
        *(each for layer in info["layers"] for each in layer["weights"]),
    ]
    distinct = {weight.data_ptr(): weight.nbytes for weight in model.parameters()}
    assert sum(each["bytes"] for each in held) == sum(distinct.values()) - model.model.norm.weight.nbytes
