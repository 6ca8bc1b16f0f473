"""Reports each collective but barriers and those of paft's threads.

Whether Python, C++ or compiled code begins one, it ends in an operator of torch's dispatcher. That
gets a kernel which listens and then passes the call on, so no function of torch's is replaced.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

_KINDS = ("reduce", "gather", "scatter", "broadcast", "alltoall", "send", "recv")


class Collective(NamedTuple):
    name: str  # the operator's, such as "allgather"
    tensor: Tensor | None  # its first
    caller: FrameType | None  # None on a thread of autograd's
    in_backward: bool


_listeners: list[Callable[[Collective], None]] = []


@contextmanager
def listening(listener: Callable[[Collective], None]) -> Iterator[None]:
    _register()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@cache
def _register() -> torch.library.Library:
    """For good, since the dispatcher must not change while another thread may be calling it."""
    library, pass_on = torch.library.Library("c10d", "IMPL"), torch.compiler.disable(_pass_on)
    for operator in torch._C._dispatch_get_all_op_names():
        space, _, name = operator.partition("::")
        if space == "c10d" and any(kind in name for kind in _KINDS):
            kernel = partial(pass_on, getattr(torch.ops.c10d, name).default, name.strip("_"))
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _pass_on(operator: Any, name: str, keys: Any, first: Any, *rest: Any, **named: Any) -> Any:
    tensor = first
    while isinstance(tensor, list):
        tensor = tensor[0] if tensor else None
    traced = keys.has(torch._C.DispatchKey.Meta)  # by a compiler
    if not (traced or threading.current_thread().name.startswith("paft-")):
        in_backward = torch._C._current_graph_task_id() >= 0
        for listener in _listeners:
            listener(Collective(name, tensor, sys._getframe().f_back, in_backward))
    below = keys.remove(torch._C.DispatchKey.BackendSelect)
    return operator.redispatch(below, first, *rest, **named)
