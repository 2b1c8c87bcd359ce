"""Shows a step the calls of `scaled_dot_product_attention`, whose arguments say what attention really saw."""

import threading
from collections.abc import Callable
from typing import Any

from torch.nn import functional

NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class SdpaWatch:
    """The function is replaced only while some thread is inside a step."""

    def __init__(self, observer: Callable[[dict[str, Any]], None]) -> None:
        self._observer = observer
        self._lock = threading.Lock()
        self._users = 0
        self._original: Callable[..., Any] = functional.scaled_dot_product_attention

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        self._observer(dict(zip(NAMES, args, strict=False)) | kwargs)
        return self._original(*args, **kwargs)

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._original = functional.scaled_dot_product_attention
                functional.scaled_dot_product_attention = self._call
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                functional.scaled_dot_product_attention = self._original
