"""What the verifier keeps of sequences that fork and go back."""

import gc

import numpy as np
import pytest
from programs import PROMPT

from genscope.analyse.sequences import history
from genscope.reference.written import WrittenKeys


@pytest.mark.parametrize("seed", range(20))
def test_a_step_s_keys_are_those_that_its_sequence_then_held(seed):
    random, known = np.random.default_rng(seed), history.History(layers=2)
    sequences, kept = [known.start(None, seed % 3)], []
    for _ in range(40):
        sequence = sequences[random.integers(len(sequences))]
        if random.random() < 0.5:
            sequences.append(sequence := known.start(sequence, random.integers(sequence.length + 1)))
        past, fed = sequence.length, random.integers(1, 6)
        sequence.grow(fed)
        slots, held = slice(past, sequence.length), slice(sequence.length)
        sequence.rows[:, slots] = random.random(sequence.rows[:, slots].shape)
        sequence.marks[slots, 0] = random.integers(1000, size=fed)
        kept.append((WrittenKeys.add_to(sequence, past), sequence.rows[1, held].copy(), sequence.marks[held, 0].copy()))
    for written, keys, positions in kept:
        np.testing.assert_equal(written.whole(1), (keys, positions))


def test_steps_that_wait_for_the_reference_keep_no_sequence_that_the_history_let_go(load, record, monkeypatch):
    monkeypatch.setattr(history, "MOST_SEQUENCES", history.FEWEST_SEQUENCES)

    def alive():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is history.Sequence]

    earlier, steps, numbers = set(alive()), 40, []

    def look(ids, scores):
        if ids.shape[1] == PROMPT.shape[1] + steps - 1:
            numbers.extend(each.id for each in alive() if each not in earlier)
        return scores

    options = dict(num_beams=4, max_new_tokens=steps, min_new_tokens=steps, logits_processor=[look])
    record(load("llama"), lambda model: model.generate(PROMPT, **options), verify=True)
    assert len(numbers) == history.FEWEST_SEQUENCES < max(numbers)
