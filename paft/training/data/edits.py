"""Follows what a script changes in its dataset during training, as a curriculum does.

Loader workers and batches that were loaded ahead have the dataset as it was, and a restarted
replica has it as the script made it. What loading itself changes, such as a cache or an open
file, belongs to one process and is no edit.
"""

import dis
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from torch import nn

from paft.checkpoint.internal import listing
from paft.compat import cpython
from paft.compat.modules import children_of
from paft.training.data.search import runs_code

_MOST = 64  # objects that are followed, and items of a list
_ABSENT = object()
_LOADING = ("__getitem__", "__getitems__", "__call__", "forward")
_ITERATING = ("__iter__", "__next__", "__len__", "set_epoch")


class Edits:
    """To the attributes of a dataset, a collator, and the datasets and transforms in them."""

    def __init__(self, dataset: object, collate: object) -> None:
        self.warn: Callable[[str], None] = lambda _: None
        self._roots: dict[str, Any] = {"dataset": dataset, "collate_fn": collate}
        self._count = 0
        self._values: dict[str, Any] = {}  # by key, such as dataset.transform.size
        self._replaced: set[str] = set()  # keys whose new values cannot be stored
        self._of_loading: set[str] = set()
        self._lacking: Collection[str] = ()  # replaced in the state that was loaded
        self._before_load: dict[str, Any] = {}
        self._kinds: dict[str, type] = {}  # by path
        self._follow()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a loader worker that is spawned has no use for it

    def look(self) -> int:
        """How many edits there have been."""
        for key, value in self._changes().items():
            path, _, name = key.rpartition(".")
            if key not in self._of_loading and name not in _set_by(self._kinds[path], _LOADING):
                self._count += 1
                if _is_plain(value):
                    self._values[key] = value
                    self._replaced.discard(key)
                else:
                    self._replaced.add(key)
        return self._count

    @contextmanager
    def loading(self) -> Iterator[int]:
        """Around the dataset's own code. Gives the number of edits."""
        try:
            yield self.look()
        finally:
            if changes := self._changes():
                self._of_loading.update(changes)
                self._replaced.difference_update(changes)
                self._values = {k: v for k, v in self._values.items() if k not in changes}

    def check(self) -> None:
        """Before a batch, by when the script has had its chance to repeat an edit."""
        if lacking := [key for key in self._lacking if key not in self._replaced]:
            self.warn(
                f"the run had replaced {listing(lacking, most=3)}, which cannot be stored, so this "
                "process has what the script first made. If samples depend on it, set it at the "
                "start of each step where it differs, or change only numbers and texts"
            )
        self._lacking = ()

    def state_dict(self) -> dict[str, Any]:
        """An object's values may describe what was replaced in it, so they go with that."""
        self.look()
        replaced = sorted(self._replaced.union(self._lacking))
        owners = tuple(f"{key.rpartition('.')[0]}." for key in replaced)
        values = {k: v for k, v in sorted(self._values.items()) if not k.startswith(owners)}
        return {"values": values, "replaced": replaced} if values or replaced else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lacking, self._before_load = state["replaced"], self._put(state["values"])
        self.look()
        self._values |= state["values"]

    def forget(self) -> None:
        """The state was that of another run, and this one begins with its own script's dataset."""
        self._put(self._before_load)
        self.look()
        self._values, self._replaced, self._lacking = {}, set(), ()

    def _put(self, values: dict[str, Any]) -> dict[str, Any]:
        before = {}
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if (table := self._tables.get(path)) is not None:
                before[key], table[name] = table.get(name, _ABSENT), value
                if value is _ABSENT:  # as for a value of its class
                    del table[name]
        return before

    def _changes(self) -> dict[str, Any]:
        """Since the last call."""
        if cpython.same_objects(self._held(), self._were_held):
            return {}
        changes = {
            f"{path}.{name}": now
            for path, table in self._tables.items()
            for name in table.keys() | self._seen[path].keys()
            if _differs(self._seen[path].get(name, _ABSENT), now := table.get(name, _ABSENT))
        }
        self._accept() if all(map(_is_plain, changes.values())) else self._follow()
        return changes

    def _follow(self) -> None:
        self._tables: dict[str, dict[str, Any]] = {}
        pending, seen = list(self._roots.items()), set()
        for path, value in pending:
            if id(value) in seen or path in self._of_loading or len(self._tables) == _MOST:
                continue
            seen.add(id(value))
            if type(value) in (list, tuple) and len(value) <= _MOST:
                pending += [(f"{path}.{at}", item) for at, item in enumerate(value)]
            elif _is_followed(value) or (path == "dataset" and hasattr(value, "__dict__")):
                table = self._tables[path] = vars(value)
                self._kinds[path] = type(value)
                parts = table | dict(children_of(value)) if isinstance(value, nn.Module) else table
                pending += [(f"{path}.{name}", part) for name, part in parts.items()]
        self._accept()

    def _accept(self) -> None:
        self._seen = {path: dict(table) for path, table in self._tables.items()}
        self._were_held = self._held()

    def _held(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables.values())))


class LateEdits:
    """Warns of a change to a sampler, which paft runs ahead, or an iterable, which it copies."""

    def __init__(self, holders: Iterable[Any], effect: str) -> None:
        tables = ((each, getattr(each, "__dict__", {})) for each in holders)
        self._first: list[Any] = [(type(each), table, dict(table)) for each, table in tables]
        self._effect = effect

    def check(self) -> None:
        for kind, table, first in self._first:
            changed = {k for k, now in table.items() if _differs(first.get(k, _ABSENT), now)}
            if changed and (changed := changed - _set_by(kind, _ITERATING)):
                self._first, names = [], listing(sorted(changed), most=3)
                text = f"the script has changed {names} of its {kind.__name__}, {self._effect}"
                warnings.warn(text, stacklevel=1)
                return


def _is_followed(value: Any) -> bool:
    """A collator may hold the model, which is no part of the data."""
    is_model = issubclass(type(value), nn.Module) and any(True for _ in value.parameters())
    return runs_code(type(value)) and not is_model


@functools.cache
def _set_by(kind: type, methods: tuple[str, ...]) -> set[str]:
    """The attributes that they assign. paft does not see every call, as by a validation loader."""
    names, found = list(methods), set[str]()
    for name in names:
        for member in (vars(base)[name] for base in kind.__mro__ if name in vars(base)):
            method = member.fget if type(member) is property else member
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                steps = dis.get_instructions(method)
                found.update(step.argval for step in steps if step.opname == "STORE_ATTR")
                names += [called for called in method.__code__.co_names if called not in names]
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MOST and all(
            type(v) not in (list, tuple) and _is_plain(v) for v in value
        )
    if type(value) is str:
        return value.isprintable()
    return value is None or type(value) in (bool, int, float) or issubclass(type(value), np.number)


def _differs(was: Any, now: Any) -> bool:
    if was is now:
        return False
    return not (type(was) is type(now) and _is_plain(was) and _is_plain(now) and was == now)
