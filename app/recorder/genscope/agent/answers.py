"""Makes answers small enough for an agent's context, and says what to call next."""

import json
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]
MOST_OF_PAGE = 6000  # characters
MOST_OF_TEXT = 1500
MOST_OF_LIST = 24


def shortened(value: Any) -> Any:
    """A long text or list keeps its two ends, and says how much lay between."""
    if isinstance(value, dict):
        return {name: shortened(each) for name, each in value.items()}
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str) and len(value) > MOST_OF_TEXT:
        half = MOST_OF_TEXT // 2
        return f"{value[:half]}[… {len(value) - 2 * half} characters left out …]{value[-half:]}"
    if isinstance(value, list) and len(value) > MOST_OF_LIST:
        half = MOST_OF_LIST // 2
        return [*shortened(value[:half]), f"[… {len(value) - 2 * half} left out …]", *shortened(value[-half:])]
    return [shortened(each) for each in value] if isinstance(value, list) else value


def paged(name: str, entries: Sequence[Any], offset: int, room: int = MOST_OF_PAGE) -> Json:
    """Those from `offset` on that fit, and at least one."""
    page: list[Any] = []
    for entry in entries[(offset := max(offset, 0)) :]:
        room -= len(json.dumps(short := shortened(entry)))
        if room < 0 and page:
            break
        page.append(short)
    end = offset + len(page)
    return {name: page, "total": len(entries), "next_offset": end if end < len(entries) else None}


def with_page(answer: Json, name: str, offset: int) -> Json:
    rest = shortened({key: value for key, value in answer.items() if key != name})
    return {**rest, **paged(name, answer[name], offset)}


def leading(findings: Sequence[Json]) -> Json | None:
    return next((each for each in findings if each["severity"] == "error"), findings[0] if findings else None)


def advice_on(finding: Json) -> str:
    place = finding["places"][0] if finding["places"] else None
    where = f"{place['file']}:{place['line']}" if place else finding["source"]
    start = f"Start at {where}, which `source` shows." if where else f"Start with the {finding['rule']} finding."
    return start if finding["cause"] else f"{start} Its cause is not proved."


def next_for_verdict(verdict: Json, is_open: bool = False) -> str:
    if (first := leading(verdict["findings"])) is not None:
        step = first["step"]
        look = (
            f"`items` and `tensor` with step={step} look inside that step, and `edit` tries a change."
            if is_open
            else f"`show` and `view` with step={step} give that step. To see its tensors, `open` the script."
        )
        if first["layer"] is not None and len(first["places"]) < 2:
            look += " If the model's code is yours, `diff` its checkpoint with the script to get the line inside it."
        return f"{advice_on(first)} {look} After a fix, `record` the script again."
    if verdict["verdict"] == "incomplete":
        return "No error was found, but not all was seen, so this is no all-clear. See incomplete_because."
    return (
        "No check found an error, which is not proof that the output is right: a loop's own way to pick and decode "
        "tokens is checked only for known mistakes. If the output is wrong, read that code with `source`, `diff` this "
        "run with one that works or with its checkpoint, or `open` it and look at its variables."
    )


def verdict_answer(verdict: Json, offset: int = 0, is_open: bool = False) -> Json:
    answer = with_page(verdict, "findings", offset)
    more = f" `check` with offset={answer['next_offset']} gives more findings." if answer["next_offset"] else ""
    return answer | {"next": next_for_verdict(verdict, is_open) + more}


def diff_answer(told: Json, offset: int) -> Json:
    # The distances of all parts are long, and the cause names the one that matters.
    answer = with_page({name: value for name, value in told.items() if name != "parts"}, "differences", offset)
    if told["cause"] is not None:
        advice = f"{advice_on(told['cause'])} After a fix, `diff` the two again. To see tensors, `open` the script."
    elif told["diverged"] is None:
        advice = "Nothing could be compared, so this is no all-clear. The message says why."
    else:
        advice = (
            "The model computes the same in both, as far as they were compared. If this input gives wrong output, look "
            "at the code that picks and decodes tokens. A checkpoint is only fed the run's own tokens."
        )
    return answer | {"next": advice}


def state_answer(state: Json) -> Json:
    """Of the findings, those of this step come first, and only a few come at all."""
    kept = (
        "model",
        "branch",
        "step",
        "steps",
        "news",
        "this_step",
        "printed",
        "compared",
        "verdict",
        "incomplete_because",
    )
    answer: Json = shortened({name: state[name] for name in kept if state.get(name) not in (None, "", [])})
    if "printed" in answer:
        answer["printed"] = shortened(without_progress_bars(state["printed"]))
    answer["text"] = shortened([row["text"] or row["ids"] for row in state["rows"] if row["ids"]])
    here = (state["branch"], state["step"])
    findings = sorted(state["findings"], key=lambda each: (each["branch"], each["step"]) != here)
    # The message says again what these hold.
    findings = [{name: value for name, value in each.items() if name not in ("facts", "fix")} for each in findings]
    answer |= {"findings": paged("page", findings, 0, MOST_OF_PAGE // 3)["page"], "findings_in_all": len(findings)}
    if "compared" in state:
        advice = "This is a branch, and `compared` sets it beside the run. `step` with branch=0 goes back."
    elif findings:
        advice = next_for_verdict(state, is_open=True)
    elif state["is_running"] or state["step"] < 0:
        advice = '`step` with until="finding" runs until a rule fires, and with a count it takes so many steps.'
    else:
        advice = f"{next_for_verdict(state)} `items` lists this step's tensors."
    return answer | {"next": advice}


def without_progress_bars(printed: str) -> str:
    """A bar draws itself again after a carriage return."""
    return "\n".join(line for line in printed.split("\n") if "\r" not in line.rstrip("\r") and "%|" not in line)


def item_line(item: Json, has_children: bool) -> Json:
    line = {name: item[name] for name in ("path", "kind", "label", "text", "shape", "dtype", "peak") if item.get(name)}
    if line.get("label") and line["path"].endswith(line["label"]):
        del line["label"]
    if item.get("whole_shape"):
        line |= {"shape": item["whole_shape"], "only_its_end_is_kept": item["shape"]}
    if place := item.get("place"):
        line["line"] = f"{place.get('file')}:{place.get('line')}: {place.get('statement', '')}"
    return line | ({"has_children": True} if has_children else {})
