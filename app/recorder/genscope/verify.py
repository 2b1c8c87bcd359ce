"""Runs the user's own model again without a cache, and measures how far each recorded step is from that."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from . import anatomy, sequences
from .distances import layer_distances, logit_distance
from .inputs import tensors_among
from .lineage import Descent
from .model_info import Model, arithmetic
from .sequences import Node
from .session import describe_error
from .step import Step
from .tensors import local
from .writer import Info, StepRecord

# What a cache-free pass makes for itself, or has no need of.
REPLAYED = {*anatomy.ID_NAMES, *anatomy.EMBEDDING_NAMES, "attention_mask", "position_ids", "cache_position"}
REPLAYED |= {"input_pos", "labels", "targets", "logits_to_keep", "num_items_in_batch"}
ADAPTERS = ("_disable_adapters", "_active_adapter")
SAME_ENOUGH = 1e-4
PROBED_TOKENS = 4
MOST_WAITING = 1024

# Makes a call unrecorded, and gives its result and the summaries of its layers.
Rerun = Callable[[Callable[[], Any]], tuple[Any, dict[int, Tensor]]]


@dataclass(eq=False)
class Claim:
    """What one row of a step computed."""

    record: StepRecord
    row: int
    nodes: list[tuple[int, Node]]
    summaries: dict[int, Tensor]
    model: Model
    module: nn.Module  # what to call again: the stack, or the module around it that gave the logits
    condition: tuple[Any, ...]


def condition_of(model: Model, stack: nn.Module) -> tuple[Any, ...]:
    """Differs once the weights, adapters or hooks do, when a later pass would prove nothing."""
    present = (each for each in stack.parameters() if not each.is_meta)  # offloaded ones are made anew at each call
    weights = [(id(each), each.dtype, 0 if each.is_inference() else each._version) for each in present]
    switches = [
        (part.training, *part._forward_hooks, *part._forward_pre_hooks, *(str(vars(part).get(n)) for n in ADAPTERS))
        for part in stack.modules()
    ]
    return hash((*weights, *switches)), getattr(model.config, "num_hidden_layers", None)


def problem_of(step: Step, record: StepRecord) -> str:
    stack = step.calls[-1].module
    extras = {path for path, _ in tensors_among(step.arguments) if path.partition(".")[0] not in REPLAYED}
    if extras:
        return f"the model was also given {min(extras)}, which the sequence does not hold"
    if step.is_reshaped or not record.ids:
        return "the model ran other positions than it was given"
    if record.details.get("sees_ahead"):
        return "queries see later keys, so a longer sequence would change them"
    rates = (
        rate for part in stack.modules() if part.training for name, rate in vars(part).items() if is_rate(part, name)
    )
    if any(isinstance(rate, float) and rate > 0 for rate in rates):
        return "the model is in training mode, and its dropout is random"
    return ""


def is_rate(module: nn.Module, name: str) -> bool:
    return name == "p" if isinstance(module, nn.Dropout) else "drop" in name or "jitter" in name


@contextlib.contextmanager
def undisturbed(module: nn.Module, model: Model) -> Iterator[None]:
    """Restores the random state, and what modules note down for their next call."""
    kept = [(table, dict(table)) for part in module.modules() for table in (vars(part), part._buffers)]
    weight, kind = arithmetic(model.layers)
    dtype = getattr(torch, model.info["dtype"])
    devices = {each.device.index for each in module.parameters() if each.is_cuda}
    casting = contextlib.nullcontext() if dtype == weight else torch.autocast(kind, dtype, dtype != torch.float32)
    try:
        with torch.random.fork_rng(sorted(devices)), torch.no_grad(), casting:
            yield
    finally:
        for table, contents in kept:
            for name in table.keys() - contents.keys():
                del table[name]
            table.update(contents)


class Verifier:
    """Steps wait here, so that one pass over the longest sequence answers for all that lead up to it."""

    def __init__(self, rerun: Rerun, store: Callable[[list[Info]], None]) -> None:
        self._rerun, self._store = rerun, store
        self._waiting: list[Claim] = []
        self._lock = threading.Lock()

    def wait(self, claims: list[Claim]) -> None:
        with self._lock:
            self._waiting += claims

    def settle_if(self, is_due: bool) -> None:
        """Between two calls of the program's. A model without `use_cache` may keep its cache inside, so it waits."""
        if is_due or len(self._waiting) >= MOST_WAITING:
            self._settle(lambda claim: claim.model.takes_use_cache)

    def settle_all(self) -> None:
        self._settle(lambda claim: True)

    def _settle(self, is_ready: Callable[[Claim], bool]) -> None:
        with self._lock:
            ready = [claim for claim in self._waiting if is_ready(claim)]
            self._waiting = [claim for claim in self._waiting if not is_ready(claim)]
        if ready:
            self._store(self._gaps_of(ready))

    def claims_of(self, step: Step, record: StepRecord, descent: Descent | None) -> list[Claim]:
        stack = step.calls[-1].module
        embeddings = step.embeddings
        if embeddings is not None:
            embeddings = None if step.is_reshaped else local(embeddings).reshape(step.rows, step.fed, -1).clone()
        rows = sequences.extend(record, descent, embeddings, problem_of(step, record))
        summaries, condition = step.summaries(), condition_of(step.model, stack)
        return [Claim(record, row, nodes, summaries, step.model, stack, condition) for row, nodes in enumerate(rows)]

    def _gaps_of(self, claims: list[Claim]) -> list[Info]:
        """The `reference` attachments of claims whose steps have been written."""
        gaps: list[Info] = []
        groups: dict[Any, list[Claim]] = {}
        for claim in claims:
            if claim.nodes and claim.record.number is not None:
                groups.setdefault((claim.model, claim.module, claim.condition), []).append(claim)
        for (model, module, condition), group in groups.items():
            stack = model.stack()
            try:
                if stack is None or condition_of(model, stack) != condition:
                    raise LookupError("the model's weights, adapters or hooks changed before it could be run again")
                with undisturbed(module, model):
                    gaps += self._measure(model, module, group)
            except Exception as error:
                problem = str(error) if type(error) is LookupError else f"the pass failed: {describe_error(error)}"
                gaps += [{"step": claim.record.number, "row": claim.row, "problem": problem} for claim in group]
        return sorted(gaps, key=lambda gap: (gap["step"], gap["row"]))

    def _measure(self, model: Model, module: nn.Module, claims: list[Claim]) -> list[Info]:
        due = {node for claim in claims for _, node in claim.nodes if not node.problem}
        tops: dict[Node, Info] = {}
        for claim in claims:
            outcome = claim.record.details["rows"][claim.row]
            if "top" in outcome:
                tops.update((node, outcome["top"]) for index, node in claim.nodes if index == outcome["choice_index"])
        passes: dict[Node, dict[int, Tensor]] = {}
        logit_gaps: dict[Node, Tensor] = {}
        for leaf in sorted(due, key=lambda node: -node.depth):
            if leaf in passes:
                continue
            path = leaf.path()
            fresh = [node for node in path if node in due and node not in passes]
            chosen = [node for node in fresh if node in tops]
            logits, summaries = self._run(model, module, path, len(path) - chosen[0].depth if chosen else 1)
            passes.update(dict.fromkeys(fresh, summaries))
            for node in chosen:
                if logits is not None and len(path) - node.depth <= len(logits):
                    theirs = logits[node.depth - len(path), tops[node]["ids"]].float().cpu()
                    logit_gaps[node] = logit_distance(theirs.new_tensor(tops[node]["logits"].tolist()), theirs)
        return [gap_of(claim, passes, logit_gaps) for claim in claims]

    def _call(self, module: nn.Module, given: Tensor, kept: int) -> tuple[Any, dict[int, Tensor]]:
        names = anatomy.parameters(module)
        wanted = anatomy.EMBEDDING_NAMES if given.is_floating_point() else anatomy.ID_NAMES
        arguments: dict[str, Any] = {next(name for name in wanted if name in names): given}
        settings = {"use_cache": False, "logits_to_keep": kept, "return_dict": True}
        arguments |= {name: value for name, value in settings.items() if name in names}
        if "input_ids" in names:
            arguments.setdefault("input_ids", None)
        return self._rerun(lambda: module(**arguments))

    def _run(
        self, model: Model, module: nn.Module, path: list[Node], kept: int
    ) -> tuple[Tensor | None, dict[int, Tensor]]:
        table = model.table.module()
        weight = next((module if table is None else table).parameters())
        device = torch.device("cpu") if weight.is_meta else weight.device
        tokens = [node.token for node in path if node.embedding is None]
        given = torch.tensor([tokens], dtype=torch.int64, device=device)
        if len(tokens) < len(path):
            own: Iterator[Tensor] = iter(())
            if tokens:
                own = iter(self._embed(model, module, given)[0])
            given = torch.stack([next(own) if n.embedding is None else n.embedding.to(device) for n in path])[None]
        output, summaries = self._call(module, given, kept)
        logits = logits_in(output, module, model)
        return None if logits is None else local(logits)[0], summaries

    def _embed(self, model: Model, module: nn.Module, ids: Tensor) -> Tensor:
        """Some models scale their tokens' embeddings, and not those that they are given."""
        table = model.table.module()
        if table is not None:
            rows: Tensor = table(ids)
            by_id, by_row = (self._call(module, each[:, :PROBED_TOKENS].clone(), 1)[1] for each in (ids, rows))
            ours, theirs = (torch.stack([summary[0] for summary in each.values()]) for each in (by_id, by_row))
            if layer_distances(ours, theirs).max() <= SAME_ENOUGH:
                return rows
        raise LookupError("the model treats a token and its embedding differently, so one pass cannot mix them")


def logits_in(output: Any, module: nn.Module, model: Model) -> Tensor | None:
    """[rows, positions, vocabulary], if that is what a module returned."""
    logits = getattr(output, "logits", None)
    is_named = logits is not None and hasattr(type(module), "generate")
    if logits is None:
        items = output if isinstance(output, tuple) else [output]
        logits = next((each for each in items if isinstance(each, Tensor) and each.dim() > 0), None)
    if not isinstance(logits, Tensor) or logits.dim() != 3 or not logits.is_floating_point() or not logits.numel():
        return None
    vocabulary, width = model.table.shape
    return logits if is_named or logits.shape[2] == vocabulary != width else None


def gap_of(claim: Claim, passes: dict[Node, dict[int, Tensor]], logit_gaps: dict[Node, Tensor]) -> Info:
    gap: Info = {"step": claim.record.number, "row": claim.row}
    places = [(index, node) for index, node in claim.nodes if not node.problem]
    if not places:
        return gap | {"problem": claim.nodes[0][1].problem}
    layers = sorted(layer for layer in claim.summaries if layer in passes[places[0][1]])
    gap["logits"] = next((logit_gaps[node] for _, node in places if node in logit_gaps), None)
    if not layers:
        return gap | ({"problem": "no layer's output could be read"} if gap["logits"] is None else {})
    indices = [index for index, _ in places]
    ours = torch.stack([claim.summaries[layer][claim.row, indices] for layer in layers])
    by_pass = {id(passes[node]): passes[node] for _, node in places}
    stacked = {key: torch.stack([summaries[layer][0] for layer in layers]) for key, summaries in by_pass.items()}
    theirs = torch.stack([stacked[id(passes[node])][:, node.depth] for _, node in places], 1)
    distances, worst = layer_distances(ours, theirs).max(1)
    gap["layers"] = torch.zeros(layers[-1] + 1, dtype=torch.float64, device="cpu")
    gap["layers"][layers] = distances
    found = dict(zip(layers, worst.tolist(), strict=True))
    gap["index"] = [indices[found.get(layer, 0)] for layer in range(layers[-1] + 1)]
    return gap
