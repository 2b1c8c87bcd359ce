"""Puts genscope's package into the host's cache, unless it is there, and becomes the relay.

It arrives as text on standard input, in a Python that has no genscope and may be too old for it.
"""

import os
import sys

MARK = b"genscope-relay:"
LEAST_RELEASE = (3, 10)


def cache_folder() -> str:
    import tempfile

    folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "genscope")
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:  # a container's user may have no home
        import atexit
        import shutil

        folder = tempfile.mkdtemp(prefix="genscope-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def unpack(line: bytes, target: str) -> None:
    """It appears whole or not at all, since another connection may be doing the same."""
    import json
    import shutil
    import tempfile

    partial = tempfile.mkdtemp(prefix="partial-", dir=os.path.dirname(target))
    try:
        for name, text in json.loads(line).items():
            path = os.path.join(partial, "genscope", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file:
                file.write(text)
        os.rename(partial, target)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        if not os.path.isdir(target):
            sys.exit(f"genscope cannot write to {os.path.dirname(target)}: {error.strerror}")


def main() -> None:
    if sys.version_info < LEAST_RELEASE:
        sys.exit(f"{sys.executable} is Python {sys.version.split()[0]}. Name one that is 3.10 or later")
    sys.path[:] = filter(None, sys.path)  # the user's own files must not stand in for Python's
    name, patience = sys.stdin.buffer.readline().decode().split()
    # From here on, whatever else prints goes to standard error.
    output = os.dup(1)
    os.dup2(2, 1)
    cache = cache_folder()
    target = os.path.join(cache, name)
    is_there = os.path.isdir(target)
    os.write(output, MARK + (b"have\n" if is_there else b"send\n"))
    if not is_there:
        unpack(sys.stdin.buffer.readline(), target)
    sys.path.insert(0, target)
    from genscope.remote.relay import serve

    serve(output, cache, float(patience))


if __name__ == "__main__":
    main()
