"""Follows SGLang's requests. It announces neither their ends nor their retractions, so each is asked."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ...base.identity import ByIdentity
from ..servers.recording import ServerRecording
from .describe import asked_of


@dataclass
class FollowedRequest:
    name: str
    request: weakref.ref[Any]
    retractions: int


class Requests:
    def __init__(self, recording: ServerRecording, dtype: torch.dtype) -> None:
        self._recording, self._dtype = recording, dtype
        self._met: ByIdentity[FollowedRequest] = ByIdentity()
        self._live: dict[str, FollowedRequest] = {}

    def __bool__(self) -> bool:
        return bool(self._live)

    def name_of(self, request: Any) -> str:
        """Meets it, if it is new."""
        followed = self._met.get(request)
        if followed is None or self._live.get(followed.name) is not followed:
            name = request.rid
            while name in self._live:  # a client may choose the id
                name += "'"
            self._met[request] = self._live[name] = followed = FollowedRequest(
                name, weakref.ref(request), request.retraction_count
            )
            self._recording.on_request(asked_of(request, name, self._dtype))
        return followed.name

    def release_stopped(self) -> None:
        ended: list[str] = []
        retracted: list[str] = []
        for name, followed in self._live.items():
            request = followed.request()
            if request is None or request.finished():
                ended.append(name)
            elif request.retraction_count != followed.retractions:
                followed.retractions = request.retraction_count
                # One that was given embeddings drops its answer, and starts anew.
                (retracted if request.input_embeds is None else ended).append(name)
        self._recording.release(retracted, has_ended=False)
        self._end(ended)

    def release_all(self) -> None:
        self._end(list(self._live))

    def _end(self, names: list[str]) -> None:
        self._recording.release(names, has_ended=True)
        for name in names:
            del self._live[name]
