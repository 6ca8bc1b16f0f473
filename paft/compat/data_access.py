"""Notices ``parameter.data``, through which a write leaves no trace in the tensor's version."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_DATA: Any = Tensor.data
_listeners: list[Callable[[Tensor], None]] = []


@contextmanager
def listening(listener: Callable[[Tensor], None]) -> Iterator[None]:
    """Call ``listener`` with a parameter before its ``data`` is read or set."""
    _listeners.append(listener)
    nn.Parameter.data = property(_get, _set)  # type: ignore[assignment]
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            del nn.Parameter.data


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _get(parameter: Tensor) -> Any:
    for listener in _listeners:
        listener(parameter)
    return _DATA.__get__(parameter)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _set(parameter: Tensor, data: Tensor) -> None:
    for listener in _listeners:
        listener(parameter)
    _DATA.__set__(parameter, data)
