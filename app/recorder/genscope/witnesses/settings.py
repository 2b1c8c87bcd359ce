"""The rotary settings of a checkpoint's config.json that the installed library replaces with its own defaults.

Their keys have moved between releases, and a release that does not know a key says nothing.
"""

import json
import re
from typing import Any

from ..base.errors import attempt
from ..capture.model.library import flat_settings
from ..records.schema import LostSetting
from ..reference.aside import on_copy

ROTARY = re.compile(r"((?:\w+_config\.)*)(?:.*\.)?(rope_theta|partial_rotary_factor)")  # a model's part, and a name


def number_in(text: str) -> float | None:
    return attempt(lambda: float(text))


def lost_settings(config: Any, text: bytes) -> list[LostSetting]:
    stored, used = flat_settings(json.loads(text)), flat_settings(config.to_dict())
    given = {found.groups(): name for name in stored if (found := ROTARY.fullmatch(name)) and number_in(stored[name])}
    values = set(map(number_in, stored.values()))
    lost = [
        LostSetting(given[found.groups()], stored[given[found.groups()]], name, value)
        for name, value in used.items()
        if (found := ROTARY.fullmatch(name)) and found.groups() in given and number_in(value) not in {*values, None}
    ]
    # Otherwise the program has chosen the value.
    read = lost and flat_settings(on_copy(config, lambda own: type(own).from_dict(json.loads(text)).to_dict()))
    return [each for each in lost if read and read.get(each.used_name) == each.used]
