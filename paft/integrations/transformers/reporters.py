"""Progress bars and experiment trackers, which run on the leader alone, whoever that becomes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

_HOMES = ("transformers.integrations", "transformers.utils.notebook")


def is_reporter(callback: object) -> bool:
    tracks = any(kind.__module__.startswith(_HOMES) for kind in type(callback).__mro__)
    return tracks or isinstance(callback, ProgressCallback | PrinterCallback)


def release(handler: Any) -> None:
    handler.callbacks = [c._callback if isinstance(c, Reporter) else c for c in handler.callbacks]


class Reporter:
    def __init__(
        self,
        callback: TrainerCallback,
        leads: Callable[[], bool],
        once: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self._callback, self._leads, self._once, self._begun = callback, leads, once, False

    def __getattr__(self, event: str) -> Callable[..., Any]:
        if not event.startswith("on_"):
            raise AttributeError(event)
        return partial(self._hear, event)

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        """A line must not be lost with the leader."""
        self._once(lambda: self._hear("on_log", *args, **kwargs) and None)

    def _hear(self, event: str, *args: Any, **kwargs: Any) -> Any:
        if not self._leads():
            return None
        if not self._begun and event != "on_train_begin":
            self._callback.on_train_begin(*args, **kwargs)
        self._begun = True
        return getattr(self._callback, event)(*args, **kwargs)
