"""The frames that led to a step, with their variables as they were then. None of the program's code is run for it."""

import itertools
from collections.abc import Iterable
from types import FrameType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..base.process import function_of, is_users, package_of, variables_of
from ..capture.step.items import Item, Items
from ..reference.model_copy import SCALARS, own_space

HIDDEN = ("torch", "genscope", "runpy", "contextlib", "threading")
MOST_VARIABLES = 300  # of one frame
MOST_MEMBERS = 24
MOST_LETTERS = 200
LISTS = (list, tuple, set, frozenset)


def raising_frame(error: BaseException) -> FrameType | None:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return None if trace is None else trace.tb_frame


def text_of(value: Any) -> str:
    kind = type(value)
    if kind in SCALARS or kind is range or issubclass(kind, np.generic):
        return repr(value[:MOST_LETTERS] if kind in (str, bytes) else value)
    if kind in LISTS and len(value) <= MOST_MEMBERS and all(type(each) in SCALARS for each in value):
        return repr(value)[:MOST_LETTERS]
    if kind is np.ndarray:
        return f"{value.dtype} array {list(value.shape)}"
    return f"{kind.__name__} of {len(value)}" if kind in (*LISTS, dict) else kind.__name__


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        return [(key, each) for key, each in dict.items(value) if type(key) in SCALARS]
    if kind in (list, tuple):
        return () if text_of(value)[0] in "[(" else enumerate(value)
    if issubclass(kind, Tensor | nn.Module | type | ModuleType):
        return ()
    return [(name, each) for name, each in own_space(value).items() if not name.startswith("_")]


def add_variable(items: Items, parent: Item, name: str, value: Any, depth: int) -> None:
    item = items.add_within(parent, name, "variable")
    item.text = text_of(value)
    if issubclass(type(value), Tensor) and not issubclass(type(value), nn.Parameter):
        items.hold(item, value)
    for key, each in itertools.islice(members_of(value), MOST_MEMBERS) if depth else ():
        add_variable(items, item, str(key), each, depth - 1)


def fill_frame(items: Items, item: Item, frame: FrameType, depth: int) -> None:
    item.label, item.line = function_of(frame), (frame.f_code, frame.f_lineno)
    item.text = "" if is_users(frame) else package_of(frame)
    listed = [
        (name, value)
        for name, value in variables_of(frame)
        if not name.startswith("__") and not issubclass(type(value), type | ModuleType | type(fill_frame))
    ]
    for name, value in listed[:MOST_VARIABLES]:
        add_variable(items, item, name, value, depth)


def forward_frame(frame: FrameType | None) -> FrameType | None:
    """Of the innermost module that is running, unless that is torch's own."""
    while frame is not None and (frame.f_code.co_name != "_call_impl" or package_of(frame) != "torch"):
        if frame.f_code.co_name == "forward" and package_of(frame) not in HIDDEN:
            return frame
        frame = frame.f_back
    return None


def add_frames(items: Items, frame: FrameType | None) -> None:
    """From that one outwards, in the place of any that the step has already."""
    items.by_path = {path: each for path, each in items.by_path.items() if each.kind not in ("frame", "variable")}
    frames = []
    while frame is not None:
        if package_of(frame) not in HIDDEN:
            frames.append(frame)
        frame = frame.f_back
    for number, each in enumerate(frames):
        fill_frame(items, items.add(f"frame {number}", "frame", "", None), each, 1)
