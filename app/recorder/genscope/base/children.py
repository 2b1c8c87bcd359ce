"""Has the Pythons that a program starts recorded too.

Their environment gets the order, and a folder on PYTHONPATH whose sitecustomize.py obeys it. The program's own
`os.environ` shows neither.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from .patches import wrapped

VARIABLE = "GENSCOPE_RECORD"
STARTUP = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "startup")
PLACE_OF_ENVIRONMENT = 7  # among the arguments of Popen._execute_child
PUT, UNSET = os.putenv, os.unsetenv

_orders: list[str] = []  # the latest counts


class Unrecorded(dict[str, str]):
    """The environment of a process that is genscope's own."""


def additions_to(environment: Mapping[Any, Any]) -> dict[str, str]:
    given = next((os.fsdecode(value) for name, value in environment.items() if os.fsdecode(name) == "PYTHONPATH"), None)
    is_there = given is not None and STARTUP in given.split(os.pathsep)
    path = given if given is not None and is_there else STARTUP if given is None else f"{STARTUP}{os.pathsep}{given}"
    return {"PYTHONPATH": path, VARIABLE: _orders[-1]} if _orders else {}


def extended(environment: Any) -> Any:
    """None stands for this process's own."""
    if not isinstance(environment, Mapping):
        return environment
    if isinstance(environment, Unrecorded):
        return environment
    additions = additions_to(environment)
    return {name: value for name, value in environment.items() if os.fsdecode(name) not in additions} | additions


def update_own_environment() -> None:
    """That of the C library, which a child inherits unless it is given another."""
    due = {name: os.environ.get(name) for name in ("PYTHONPATH", VARIABLE)} | additions_to(os.environ)
    for name, value in due.items():
        UNSET(name) if value is None else PUT(name, value)


def put(original: Any, name: Any, value: Any) -> None:
    original(name, value)
    if os.fsdecode(name) == "PYTHONPATH" and _orders:
        PUT(name, additions_to({name: value})["PYTHONPATH"])


def unset(original: Any, name: Any) -> None:
    original(name)
    if os.fsdecode(name) in (additions := additions_to({})):
        PUT(name, additions[os.fsdecode(name)])


def execute_child(original: Any, *args: Any) -> Any:
    place = PLACE_OF_ENVIRONMENT
    return original(*args[:place], extended(args[place]), *args[place + 1 :])


def with_environment(original: Any, path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
    return original(path, argv, extended(env), **kwargs)


@contextlib.contextmanager
def recording_children(order: str) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(update_own_environment)
        _orders.append(order)
        undo.callback(_orders.remove, order)
        update_own_environment()
        undo.enter_context(wrapped(os, "putenv", put))
        undo.enter_context(wrapped(os, "unsetenv", unset))
        undo.enter_context(wrapped(subprocess.Popen, "_execute_child", execute_child))
        for name in ("execve", "posix_spawn", "posix_spawnp"):
            undo.enter_context(wrapped(os, name, with_environment))
        yield
