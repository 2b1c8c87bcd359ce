"""The room for a step's tensors."""

import torch

from genscope.capture.step import items as kept
from genscope.control import held_tensors


def test_a_long_step_keeps_the_end_of_every_tensor_within_its_room(monkeypatch):
    monkeypatch.setattr(kept, "ROOM", 1 << 22)
    items, whole = kept.Items(["20/op#3"], True, 30), torch.arange(4000 * 16.0).view(1, 4000, 16)
    items.rows, items.fed = 1, 4000
    for layer in range(30):
        module = items.add(str(layer), "module", "", None)
        module.layer = layer
        for _ in range(150):
            items.hold(items.add_within(module, "op", "operation"), whole)
    held = [each.tensor for each in items.by_path.values() if each.kind == "operation"]
    assert all(torch.equal(each, whole[:, -each.shape[1] :]) for each in held)
    assert torch.equal(items.by_path["20/op#3"].tensor, whole)
    assert sum(each.nbytes for each in held) <= kept.ROOM + whole.nbytes


def test_a_tensor_that_was_cut_still_tells_its_shape_and_its_nan(monkeypatch):
    monkeypatch.setattr(kept, "ROOM", 1 << 16)
    items, whole = kept.Items([], True, 1), torch.ones(1, 4000, 16)
    items.rows, items.fed, whole[0, 3, 5] = 1, 4000, torch.nan
    items.hold(item := items.add("op", "operation", "", None), whole)
    told = held_tensors.describe(item, 4000)
    assert told.whole_shape == [1, 4000, 16]
    assert told.origin[1] == 4000 - told.shape[1] > 3
    assert told.peak != told.peak
