"""A loop's tokens are held to the logits that it chose them from."""

import pytest
import torch
import transformers as tf
from witnessed import IDS, VOCABULARY, assert_clean, first_of, loop, new_llama

RULE = "token-choice"


def sample(logits):
    return torch.multinomial(logits.softmax(-1), 1)


def top_k(logits):
    best = logits.topk(8)
    return best.indices.gather(1, sample(best.values))


def grammar(logits):
    return sample(logits.masked_fill(torch.arange(VOCABULARY) % 16 != 8, -torch.inf))


def reseeded(logits):
    return torch.cat([torch.multinomial(row.softmax(-1), 1, generator=torch.manual_seed(3))[None] for row in logits])


def run(choose, rows=1, steps=10, **changes):
    return lambda: loop(new_llama(eos_token_id=300, **changes), choose, steps, IDS.repeat(rows, 1))


@pytest.mark.parametrize(
    "choose",
    [
        sample,
        top_k,
        grammar,
        lambda logits: sample(logits / 1.8),
        lambda logits: (logits - torch.empty_like(logits).exponential_().log()).argmax(-1, keepdim=True),
    ],
    ids=["plain", "top-k", "grammar", "hot", "gumbel"],
)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_right_sampler_is_clean(watch, choose, rows):
    assert_clean(watch(run(choose, rows), None), "logits")


@pytest.mark.parametrize(
    ("choose", "rows", "severity", "words"),
    [
        (lambda logits: logits.argmin(-1, keepdim=True), 1, "error", "least likely"),
        (lambda logits: sample(logits.topk(8).values), 1, "error", "never mapped back"),
        (lambda logits: sample(logits.softmax(-1)), 1, "error", "Softmax is applied twice"),
        (lambda logits: logits.argmax(-1, keepdim=True) + 1, 1, "warning", "plus 1"),
        (lambda logits: sample(logits[:1]).expand(3, 1), 3, "warning", "copied to every row"),
        (reseeded, 3, "warning", "same random numbers"),
    ],
    ids=["argmin", "rank", "two softmaxes", "offset", "one draw", "one seed"],
)
def test_a_wrong_sampler(watch, choose, rows, severity, words):
    first_of(watch(run(choose, rows), None), RULE, severity, words)


def test_ids_that_pass_through_bfloat16(watch):
    program = run(lambda logits: logits.argmax(-1, keepdim=True).bfloat16().long(), vocab_size=4000)
    first_of(watch(program, None), RULE, "error", "bfloat16")


def test_known_tokens_and_a_run_past_eos_are_only_noted(watch):
    known = iter([7, 31, 200, 14, 99, 65, 120, 300, 44, 45])
    verdict = watch(run(lambda _: torch.tensor([[next(known)]])), None)
    assert_clean(verdict)
    assert [word for word in ("known text", "past an EOS") if word not in " ".join(verdict["notes"])] == []


class StopsAt(tf.StoppingCriteria):
    def __init__(self, token, by_row):
        self.token, self.by_row, self.calls = token, by_row, 0

    def __call__(self, input_ids, scores, **options):
        self.calls += 1
        has_it = input_ids[:, -1] == self.token
        return has_it if self.by_row else bool(has_it.any())


@pytest.mark.parametrize("by_row", [False, True])
def test_a_criterion_must_answer_for_each_row(watch, by_row):
    options = dict(inputs=torch.cat([IDS, IDS.flip(1)]), max_new_tokens=5, pad_token_id=0)
    criterion = StopsAt(new_llama().generate(**options)[0, -3], by_row)
    verdict = watch(lambda: new_llama().generate(**options, stopping_criteria=[criterion]), None)
    assert criterion.calls == (5 if by_row else 3)
    if by_row:
        assert_clean(verdict)
    else:
        assert first_of(verdict, "stop-condition", "warning", "StopsAt", "another row")["row"] == 1


@pytest.mark.parametrize(("position", "words"), [(0, "first token"), (-2, "last token but one"), (-1, None)])
def test_the_first_token_comes_from_the_last_position(watch, position, words):
    def program():
        model, cache = new_llama(eos_token_id=300), tf.DynamicCache()
        token = model(IDS.flip(1).repeat(1, 3), past_key_values=cache).logits[:, position, None].argmax(-1)
        for _ in range(5):
            token = model(token, past_key_values=cache).logits.argmax(-1)

    verdict = watch(program, None)
    first_of(verdict, RULE, "warning", "wrong position", words) if words else assert_clean(verdict)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("kind", ["reordered", "not reordered", "greedy after the first token"])
def test_a_beams_cache_goes_with_it(watch, kind, width):
    def program():
        model, cache = new_llama(eos_token_id=300), tf.DynamicCache()
        fed, scores = IDS.repeat(width, 1), torch.tensor([0, *[-torch.inf] * (width - 1)])
        for step in range(16):
            chances = model(fed, past_key_values=cache).logits[:, -1].log_softmax(-1)
            scores, best = (scores[:, None] + chances).flatten().topk(width)
            fed = (chances.argmax(-1) if step and kind.startswith("greedy") else best % VOCABULARY)[:, None]
            if kind == "reordered":
                cache.reorder_cache(best // VOCABULARY)

    verdict = watch(program, None)
    if kind == "not reordered":
        first_of(verdict, "input-continuity", "error", "beam search", "not reordered")
    else:
        assert_clean(verdict)
