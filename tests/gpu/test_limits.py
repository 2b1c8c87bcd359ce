"""What a full-size model may ask of a GPU."""

import functools

import hollow
import pytest
from stand_in import ARCHITECTURES, GB, Machine, generate

LONG = 32000
# Of one row: keys and values in bfloat16 for each position, and the Mamba layers' float32 states and their windows.
CACHE_BYTES = {
    "llama": LONG * 32 * 2 * 8 * 128 * 2,
    "nemotron": LONG * 4 * 2 * 8 * 128 * 2 + 21 * (96 * 80 * 128 * 4 + 3 * 9728 * 2),
}


@functools.cache
def steps_of(folder, architecture, positions=512):
    result = generate(folder, Machine(architecture), positions=positions, steps=5)
    assert (len(result.steps), result.misuses) == (5, []), result.log
    assert "slow path" not in result.log
    return result


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", hollow.MODELS)
class TestAStep:
    def test_takes_at_most_450_operations(self, models, name, architecture):
        # The first decode step makes room in the cache.
        for step in steps_of(models[name][0], architecture).steps[2:]:
            assert step.operations <= 450, str(step)

    def test_waits_once_for_one_small_copy(self, models, name, architecture):
        logits = 4 * hollow.MODELS[name][0]["vocab_size"]
        for step in steps_of(models[name][0], architecture).steps[2:]:
            assert (step.waits, step.copies["to_host"]) == (1, 1), str(step)
            assert logits <= step.copied_bytes["to_host"] < 1.5 * logits
            assert step.copied_bytes["to_device"] < 16384

    def test_of_prefill_has_memory_efficient_attention(self, models, name, architecture):
        prefill, *others = steps_of(models[name][0], architecture).steps
        assert prefill.attention == {"efficient"}
        assert all(step.attention <= {"efficient"} for step in others)


@pytest.mark.parametrize(("name", "architecture"), [("llama", 89), ("nemotron", 90)])
def test_a_long_context_takes_weights_cache_and_a_gigabyte(models, name, architecture):
    folder, weights = models[name]
    result = steps_of(folder, architecture, LONG)
    assert result.steps[0].attention == {"efficient"}
    assert weights + CACHE_BYTES[name] < result.peak_bytes[0] <= weights + CACHE_BYTES[name] + GB
    assert result.steps[-1].waits == 1
