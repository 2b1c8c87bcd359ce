"""Where the program is."""

import linecache
import sys
from types import FrameType

from ..base.process import function_of, package_of
from ..capture.taps.code import is_programs
from ..records.schema import SourcePlace

MOST_PLACES = 3


def calling_places() -> list[SourcePlace]:
    """The innermost lines on the call stack that are no library's."""
    frame: FrameType | None = sys._getframe(1)
    places: list[SourcePlace] = []
    while frame is not None and len(places) < MOST_PLACES:
        if is_programs(package_of(frame)):
            file, line = frame.f_code.co_filename, frame.f_lineno
            places.append(SourcePlace(file, line, function_of(frame), linecache.getline(file, line).strip()))
        frame = frame.f_back
    return places
