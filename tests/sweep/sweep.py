"""Records transformers' causal architectures with --verify, and holds each verdict against the logits.

usage: python tests/sweep/sweep.py [FAMILY...]

Each run's logits are compared with those of a cache-free forward pass over each row alone, which is made here, without
the recorder. A finding on a run that agrees is a false alarm, and a run that differs with no finding is a miss.
The exit status is 1 if there is either, if the recorder changed a result, or if it could not read something.
"""

import inspect
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from tiny import tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import genscope

CLI = Path(os.environ.get("GENSCOPE_BUILD", Path(__file__).parents[2] / "build")) / "bin" / "genscope-cli"
PROMPT = torch.tensor([[5, 17, 42, 8, 23, 61, 9, 30, 77]])
NEW = dict(max_new_tokens=3, min_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True)
ROUNDING = 1e-4  # a finding must have more than this behind it
TOLERANCE = 1e-3  # the checker's for float32: more than this must give a finding


def generated(model, prompts, **inputs):
    """Each row's whole sequence, and the logits at its end."""
    out = model.generate(**inputs, **NEW)
    logits, new = torch.stack(out.logits, 1), out.sequences[:, -NEW["max_new_tokens"] : -1]
    return [(torch.cat([prompt, tokens]), rows) for prompt, tokens, rows in zip(prompts, new, logits, strict=True)]


def plain(model):
    return generated(model, PROMPT, input_ids=PROMPT)


def padded(model):
    ids = torch.cat([PROMPT, PROMPT.flip(1)])
    ids[1, :4] = 0
    return generated(model, [ids[0], ids[1, 4:]], input_ids=ids, attention_mask=(ids != 0).long())


def embeddings(model):
    rows = model.get_input_embeddings()(PROMPT)
    if not torch.allclose(model(inputs_embeds=rows.clone()).logits, model(PROMPT).logits, atol=1e-5):
        raise NotImplementedError("a token and its embedding are not the same input")
    return generated(model, PROMPT, inputs_embeds=rows)


def chunked(model):
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in ("cache_params", "past_key_values", "state") if name in takes)
    cache, logits = None, []
    for piece in PROMPT.split([4, 4, 1], 1):
        out = model(piece, use_cache=True, **{name: cache})
        cache = getattr(out, name)
        if cache is None:
            raise NotImplementedError("the model returns no cache")
        logits.append(out.logits[0])
    return [(PROMPT[0], torch.cat(logits))]


SCENARIOS = (plain, padded, chunked, embeddings)


def distance_from_cache_free(model, rows):
    worst = 0.0
    for ids, logits in rows:
        expected = model(ids[None], use_cache=False).logits[0, -len(logits) :]
        finite = expected.abs() < 1e9  # some models rule tokens out
        worst = max(worst, float((logits - expected)[finite].abs().max() / expected[finite].abs().max()))
    return worst


def judge(model, scenario, trace):
    try:
        expected = scenario(model)
        distance = distance_from_cache_free(model, expected)
    except Exception as error:
        return "not run", f"{type(error).__name__}: {error}".splitlines()[0][:80]
    with genscope.record(model, trace, verify=True):
        rows = scenario(model)
    if not all(torch.equal(ours[1], theirs[1]) for ours, theirs in zip(rows, expected, strict=True)):
        return "CHANGED", ""
    done = subprocess.run([CLI, "check", trace, "--json"], capture_output=True, text=True, check=False)
    if done.returncode == 2:
        return "UNREAD", done.stderr.strip()
    with sqlite3.connect(trace) as database:
        query = "SELECT DISTINCT value FROM details, json_each(info, '$.remarks') WHERE value LIKE 'something%'"
        if failures := database.execute(query).fetchall():
            return "UNREAD", failures[0][0]
    verdict = json.loads(done.stdout)
    rules = ", ".join(f"{finding['rule']} at step {finding['step']}" for finding in verdict["findings"])
    if rules:
        return "bug" if distance > ROUNDING else "FALSE ALARM", f"logits off by {distance:.2g}: {rules}"
    unchecked = f"unchecked: {', '.join(verdict['unchecked'])}" if verdict["unchecked"] else ""
    if "reference-mismatch" in verdict["unchecked"]:
        return "not verified", f"logits off by {distance:.2g}; {unchecked}"
    return ("MISS", f"logits off by {distance:.2g} {unchecked}") if distance > TOLERANCE else ("clean", unchecked)


def main(families):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts, swept = Counter(), 0
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            model = tiny_model(family)
            plain(model)
        except Exception as error:
            print(f"{family}: no tiny model: {type(error).__name__}: {error}".splitlines()[0][:120], flush=True)
            continue
        swept += 1
        with tempfile.TemporaryDirectory() as folder:
            for scenario in SCENARIOS:
                try:
                    outcome, detail = judge(model, scenario, Path(folder) / "run.gstrace")
                except genscope.InputError as error:
                    outcome, detail = "refused", str(error)
                counts[outcome] += 1
                if outcome != "clean" or detail:
                    print(f"{family} {scenario.__name__}: {outcome}: {detail}", flush=True)
    print(f"transformers {transformers.__version__}, {swept} architectures: {dict(counts)}")
    return int(any(outcome.isupper() for outcome in counts))


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(main(sys.argv[1:]))
