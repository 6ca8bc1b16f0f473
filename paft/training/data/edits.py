"""Follows what a script changes in its dataset during training, as a curriculum does.

Loader workers and batches that were loaded ahead have the dataset as it was, and a restarted
replica has it as the script made it. What loading itself changes, such as a cache or an open
file, belongs to one process and is no edit.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np
from torch import nn

from paft.checkpoint.internal import listing
from paft.compat import cpython
from paft.compat.datasets import FORMAT_OPTIONS
from paft.compat.modules import children_of
from paft.training.data.search import runs_code

_MOST = 256  # objects that are followed, and items of a list
_ABSENT = object()
_LOADING = ("__getitem__", "__getitems__", "__call__", "forward")
_ITERATING = ("__iter__", "__next__", "__len__", "set_epoch")


class Edits:
    """To the attributes of a dataset, a collator, and the datasets and transforms in them."""

    def __init__(self, dataset: object, collate: object) -> None:
        self.warn: Callable[[str], None] = lambda _: None
        self._roots: dict[str, Any] = {"dataset": dataset, "collate_fn": collate}
        self._count = self.replacements = 0
        self.values: dict[str, Any] = {}  # by key, such as dataset.transform.size
        self._replaced: set[str] = set()  # keys whose new values cannot be stored
        self._of_loading: set[str] = set()
        self._kinds: dict[str, type] = {}  # by path
        # Of the state that was loaded: what it had replaced, and the values beside those.
        self._lacking: Collection[str] = ()
        self._put_off: dict[str, Any] = {}
        self._before_load: dict[str, Any] = {}
        self._follow()

    def __reduce__(self) -> tuple[Any, ...]:
        return Edits, tuple(self._roots.values())  # for a loader worker that is spawned

    def look(self) -> int:
        """How many edits there have been."""
        for key, value in self._changes().items():
            path, _, name = key.rpartition(".")
            if key in self._of_loading or name in _set_by(self._kinds[path], _LOADING):
                continue
            self._count += 1
            self._put_off.pop(key, None)
            self._drop(key)
            if _is_plain(value):
                self.values[key] = value
            else:
                self._replaced.add(key)
                self.replacements += 1
        return self._count

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the dataset's own code."""
        self.look()
        try:
            yield
        finally:
            for key in self._changes():
                self._of_loading.add(key)
                self._drop(key)

    def before_batch(self) -> None:
        """By now the script has had its chance to replace what a loaded state had replaced."""
        if not self._lacking:
            return
        self.look()
        self.put(self._put_off)
        if lacking := [key for key in self._lacking if key not in self._replaced]:
            self.warn(
                f"the run had replaced {listing(lacking, most=3)}, which cannot be stored, so this "
                "process has what the script first made. If samples depend on it, set it at the "
                "start of each step where it differs, or change only numbers and texts"
            )
        self._lacking, self._put_off = (), {}

    def state_dict(self) -> dict[str, Any]:
        self.look()
        values = dict(sorted((self.values | self._put_off).items()))
        replaced = sorted(self._replaced.union(self._lacking))
        return {"values": values, "replaced": replaced} if values or replaced else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Values beside a replaced object wait, as they may tell the script to make that anew."""
        self._lacking, values = state["replaced"], state["values"]
        owners = tuple(f"{key.rpartition('.')[0]}." for key in self._lacking)
        now = {key: value for key, value in values.items() if not key.startswith(owners)}
        self._before_load = self.put(now)
        self.look()
        self.values |= now
        self._put_off = {key: value for key, value in values.items() if key not in now}

    def forget(self) -> None:
        """The state was that of another run, and this one begins with its own script's dataset."""
        self.put(self._before_load)
        self.look()
        self.values, self._replaced, self._lacking, self._put_off = {}, set(), (), {}

    def put(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return what was there before."""
        before = {}
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if (table := self._tables.get(path)) is not None:
                before[key], table[name] = table.get(name, _ABSENT), value
                if value is _ABSENT:  # as for a value of its class
                    del table[name]
        return before

    def _drop(self, key: str) -> None:
        """With the edits to what it held."""
        self.values = {k: v for k, v in self.values.items() if not f"{k}.".startswith(f"{key}.")}
        self._replaced = {k for k in self._replaced if not f"{k}.".startswith(f"{key}.")}

    def _changes(self) -> dict[str, Any]:
        """Since the last call."""
        if cpython.same_objects(self._held(), self._were_held):
            return {}
        changes = {
            f"{path}.{name}": now
            for path, table in self._tables.items()
            for name in table.keys() | self._seen[path].keys()
            if _differs(name, self._seen[path].get(name, _ABSENT), now := table.get(name, _ABSENT))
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
            changed = {k for k, now in table.items() if _differs(k, first.get(k, _ABSENT), now)}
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
    members = [pair for base in kind.__mro__ for pair in vars(base).items()]
    found = {name for name, member in members if type(member) is functools.cached_property}
    names = list(methods)
    for name in names:
        for member in (member for key, member in members if key == name):
            method = member.fget if type(member) is property else member
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                assigned, used = cpython.attributes_of_self(method.__code__)
                found |= assigned
                names += used.difference(names)
    return found


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return len(value) <= _MOST and all(
            type(v) not in (list, tuple) and _is_plain(v) for v in value
        )
    if type(value) is str:
        return value.isprintable()
    return value is None or type(value) in (bool, int, float) or issubclass(type(value), np.number)


def _differs(name: str, was: Any, now: Any) -> bool:
    if was is now or type(was) is not type(now):
        return was is not now
    if name == FORMAT_OPTIONS and type(now) is dict:
        return was.keys() != now.keys() or any(_differs(k, was[k], v) for k, v in now.items())
    is_comparable = type(now) is MethodType or (_is_plain(was) and _is_plain(now))
    return not (is_comparable and was == now)
