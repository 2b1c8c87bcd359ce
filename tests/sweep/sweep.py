"""Records transformers' architectures with --verify, and holds each verdict against the logits.

usage: python tests/sweep/sweep.py [FAMILY... | causal | attached]

The attached ones are the vision-language, speech and encoder-decoder architectures.

Each run's logits are compared with those of a cache-free forward pass over each row alone, which is made here, without
the recorder. A finding on a run that agrees is a false alarm, and a run that differs with no finding is a miss.
The exit status is 1 if there is either, if the recorder changed a result, or if it could not read something.
"""

import functools
import os
import sqlite3
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from attached import FAMILIES, inputs_for, tiny_attached
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import genscope
from genscope.audit.scenarios import SCENARIOS, NotApplicable, prompt_for
from genscope.audit.tiny import tiny_model
from genscope.recording.checker import verdict_of
from genscope.reference.plan import NOT_RETURNED

NEW = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
# A finding must have this much behind it, or that many times the distance of the same model's plain run.
ROUNDING, TIMES_THE_PLAIN = 1e-4, 30
TOLERANCE = 1e-3  # the checker's for float32: more than this must give a finding


def causal(scenario, model):
    """One of the audit's, with the arguments of a pass over each of its sequences."""
    ids = prompt_for(model)
    if scenario in (SCENARIOS["one-embedding"], SCENARIOS["many-embeddings"]):
        rows = model.get_input_embeddings()(ids)
        if not torch.allclose(model(inputs_embeds=rows).logits, model(ids).logits, atol=1e-5):
            raise NotImplementedError("a token and its embedding are not the same input")
    return lambda: [({"input_ids": whole[None]}, logits[None]) for whole, logits in scenario(model)]


def attached(model, rows=1, **settings):
    given = inputs_for(model, rows)
    return lambda: with_attachments(model, given, settings)


def row_alone(given, row, rows, tokens, config):
    """The arguments of a pass over one row, with no padding, and then `tokens`."""
    alone = {name: value.chunk(rows)[row] for name, value in given.items()}
    if config.is_encoder_decoder:
        return alone | {"decoder_input_ids": tokens[None, :-1]}
    new, is_real = tokens[None, -NEW["max_new_tokens"] : -1], alone["attention_mask"][0] != 0
    tails = {"input_ids": new, "attention_mask": new * 0 + 1, "mm_token_type_ids": new * 0}
    tails["token_type_ids"] = new * 0 + (config.model_type == "paligemma")  # which marks its suffix, and not its image
    return alone | {
        name: torch.cat([alone[name][:, is_real], tail], 1) for name, tail in tails.items() if name in given
    }


def with_attachments(model, given, settings):
    out = model.generate(**given, **NEW | settings)
    logits, rows = torch.stack(out.logits, 1), len(out.sequences)
    if (
        "input_ids" in given
        and not model.config.is_encoder_decoder
        and not torch.equal(out.sequences[:, : -logits.shape[1]], given["input_ids"])
    ):
        raise NotImplementedError("generate rewrites the prompt")
    if "num_beams" in settings:
        logits = logits[out.beam_indices.long(), torch.arange(logits.shape[1])]
    return [(row_alone(given, row, rows, out.sequences[row], model.config), logits[row, None]) for row in range(rows)]


CAUSAL = {name: functools.partial(causal, scenario) for name, scenario in SCENARIOS.items()}
ATTACHED = {
    "attached": attached,
    "attached batch": functools.partial(attached, rows=2),
    "attached beams": functools.partial(attached, num_beams=2, output_scores=True),
}


def distance_from_cache_free(model, rows):
    worst = 0.0
    for whole, logits in rows:
        expected = model(**whole, use_cache=False).logits[:, -logits.shape[1] :]
        finite = expected.abs() < 1e9  # some models rule tokens out
        worst = max(worst, float((logits - expected)[finite].abs().max() / expected[finite].abs().max()))
    return worst


def is_same(first, second):
    return all(torch.equal(ours[1], theirs[1]) for ours, theirs in zip(first, second, strict=True))


def judge(model, scenario, trace, rounding):
    try:
        run = scenario(model)
        expected = run()
        distance = distance_from_cache_free(model, expected)
        if not is_same(run(), expected):
            return "not run", "it gives another result each time"
    except NotApplicable:
        return "unsuited", ""
    except Exception as error:
        return "not run", f"{type(error).__name__}: {error}".splitlines()[0][:80]
    with genscope.record(model, trace, verify=True):
        rows = run()
    if not is_same(rows, expected):
        return "CHANGED", ""
    verdict = verdict_of(trace)
    with sqlite3.connect(trace) as database:
        query = "SELECT DISTINCT value FROM details, json_each(info, '$.remarks') WHERE value LIKE 'something%'"
        if failures := database.execute(query).fetchall():
            return "UNREAD", failures[0][0]
    rules = ", ".join(f"{finding['rule']} at step {finding['step']}" for finding in verdict["findings"])
    if rules:
        rules += f" ({verdict['findings'][0]['message']})" if "VERBOSE" in os.environ else ""
        return "bug" if distance > rounding else "FALSE ALARM", f"logits off by {distance:.2g}: {rules}"
    reasons = {rule: why for rule, why in verdict["unchecked_because"].items() if why != NOT_RETURNED}
    unchecked = f"unchecked: {', '.join(reasons)}" if reasons else ""
    if "reference-mismatch" in reasons:
        return "not verified", f"logits off by {distance:.2g}; {reasons['reference-mismatch']}"
    return ("MISS", f"logits off by {distance:.2g} {unchecked}") if distance > TOLERANCE else ("clean", unchecked)


def main(families):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts, swept = Counter(), 0
    groups = {
        "causal": (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            lambda family: tiny_model(transformers.AutoConfig.for_model(family)),
            CAUSAL,
        ),
        "attached": (FAMILIES, tiny_attached, ATTACHED),
    }
    chosen = [
        (family, make, scenarios)
        for group, (names, make, scenarios) in groups.items()
        for family in names
        if not families or group in families or family in families
    ]
    for family, make, scenarios in chosen:
        try:
            model = make(family)
            plain = distance_from_cache_free(model, next(iter(scenarios.values()))(model)())
        except Exception as error:
            print(f"{family}: no tiny model: {type(error).__name__}: {error}".splitlines()[0][:120], flush=True)
            continue
        swept += 1
        rounding = min(ROUNDING, TIMES_THE_PLAIN * max(plain, torch.finfo().eps))
        with tempfile.TemporaryDirectory() as folder:
            for name, scenario in scenarios.items():
                try:
                    outcome, detail = judge(model, scenario, Path(folder) / "run.gstrace", rounding)
                except genscope.InputError as error:
                    outcome, detail = "refused", str(error)
                counts[outcome] += 1
                if outcome not in ("clean", "unsuited") or detail:
                    print(f"{family} {name}: {outcome}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}, {swept} architectures: {dict(counts)}")
    return int(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main(sys.argv[1:]))
