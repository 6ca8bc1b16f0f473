"""Finds the generators that a function reaches by name, in a closure or among its globals."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from paft.training.data.search import Path, Search
from paft.training.state.encoding import MACHINERY


def generators_of(function: Callable[..., object]) -> dict[Path, Any]:
    """Those in variables and attributes. A container's may each be meant for one call."""
    variables: dict[str, object] = {"": function}
    reached: list[object] = [function]
    seen: set[int] = set()
    for each in reached:
        if type(each) is partial:
            reached += [each.func, *each.args, *each.keywords.values()]
        elif type(each) is MethodType:
            reached.append(each.__func__)
        elif type(each) is FunctionType and id(each) not in seen:
            seen.add(id(each))
            for name, value in _variables(inspect.unwrap(each)):
                variables[f"{each.__qualname__} {name}"] = value
                reached.append(value)
    return Search([SimpleNamespace(**variables)], skipped=(list, tuple, dict, deque)).found


def _variables(function: Any) -> Iterator[tuple[str, object]]:
    if type(function) is not FunctionType or str(function.__module__).split(".")[0] in MACHINERY:
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    for name, parameter in inspect.signature(function).parameters.items():
        yield name, parameter.default
    module = function.__globals__
    yield from ((name, module[name]) for name in _names(function.__code__) if name in module)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
