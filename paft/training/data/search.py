"""Finds the random generators that objects hold, at any depth, and notices new ones."""

import functools
import gc
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from paft.checkpoint.internal import is_generator
from paft.compat import cpython
from paft.training.data.seeding import GLOBAL
from paft.training.state.encoding import MACHINERY

Path = tuple[object, ...]
_Place = tuple[Path, Any, bool]  # and whether it is watched

_WIDE = 64  # a longer container is searched last, and is not watched if it holds mere samples
_LEAVES = frozenset({type(None), bool, int, float, str, bytes, Tensor, nn.Parameter, np.ndarray})
_CONTAINERS = (list, tuple, dict, deque)
_FUNCTIONS = (functools.partial, MethodType, FunctionType, CellType)
_GENERATORS = ("Generator", "Random", "RandomState")
# Of torch's and the standard library's objects, only these kinds can hold a script's generators.
_HOLDERS: tuple[type, ...] = (nn.Module, torch.optim.Optimizer, Dataset, Sampler, DataLoader)
_HOLDERS += (SimpleNamespace, Namespace, UserDict, UserList, threading.local)

_by_kind: Callable[[Callable[[type], Any]], Callable[[type], Any]] = functools.lru_cache(1024)


class _Watched(NamedTuple):
    value: Any
    attributes: object
    held: bytes  # the ids of all that the two hold, packed so that they compare in one call
    parts: dict[object, int]  # ids by name, of those that may hold more

    @classmethod
    def of(cls, value: Any) -> "_Watched":
        attributes = getattr(value, "__dict__", None)
        parts = {name: id(part) for name, part in _parts(value) if type(part) not in _LEAVES}
        return cls(value, attributes, _ids_in(value, attributes), parts)


class Search:
    """``found`` is in the order of a breadth-first walk, which stored runs rely on."""

    def __init__(self, holders: Iterable[object], skipped: tuple[type, ...] = ()) -> None:
        """It does not look into objects of the kinds in ``skipped``."""
        self.found: dict[Path, Any] = {}
        self._watched: dict[Path, _Watched] = {}  # each comes after those that hold it
        self._skipped = skipped
        self._moves: Counter[Path] = Counter()  # how often a list has grown or shifted
        self._walk([((at,), holder, True) for at, holder in enumerate(holders)])
        self._first = set(self.found)  # these stay, wherever they go

    def refresh(self) -> None:
        """Look into whatever has been put in a watched place since, and let go of what has left."""
        held = gc.get_referents(*self._watch)
        if self._ids == cpython.addresses(held):
            return
        new = {id(each) for each in held if type(each) not in _LEAVES}
        new.difference_update(memoryview(self._ids).cast("P"))
        places: list[_Place] = []
        left: set[Path] = set()
        for path, was in list(self._watched.items()):
            if _is_under(path, left):
                new.add(id(self._watched.pop(path).value))  # another place may hold it too
            elif was.held == _ids_in(was.value, was.attributes):
                continue
            elif _is_wide(was.value) and not (_is_cache(was.value) or self._has_found(path)):
                left.add(path)
                places.append((path, self._watched.pop(path).value, True))
            else:
                now = self._watched[path] = _Watched.of(was.value)
                left.update((*path, k) for k, at in was.parts.items() if now.parts.get(k) != at)
                if isinstance(now.value, list | deque) and _has_moved(was, now):
                    self._moves[path] += 1
        for path in self.found.keys() - self._first:
            if _is_under(path, left):
                new.add(id(self.found.pop(path)))
        for path, now in self._watched.items() if new else ():
            if not new.isdisjoint(memoryview(now.held).cast("P")):
                places += [((*path, k), v, True) for k, v in _parts(now.value) if id(v) in new]
        self._walk(places)

    def is_in_moving_list(self, path: Path) -> bool:
        """Its place then depends on the order in which things came. One filling does not count."""
        return any(self._moves[path[:end]] > 1 for end in range(len(path)))

    def _has_found(self, place: Path) -> bool:
        return any(path[: len(place)] == place for path in self.found)

    def _walk(self, level: list[_Place]) -> None:
        seen = {id(each.value): each.value for each in self._watched.values()}
        seen |= {id(each): each for each in self.found.values()}
        later: list[_Place] = []
        while level:
            below: list[_Place] = []
            for path, value, watched in level:
                if id(value) not in seen and not issubclass(type(value), self._skipped):
                    seen[id(value)] = value
                    last = _is_wide(value) or issubclass(type(value), nn.Module)
                    (later if last else below).extend(self._visit(path, value, watched))
            level, later = (below, later) if below else (later, [])
        self._watch = [part for each in self._watched.values() for part in each[:2]]
        self._ids = _ids_in(*self._watch)

    def _visit(self, path: Path, value: Any, watched: bool) -> list[_Place]:
        kind = type(value)
        if _is_generator(value):
            if value not in GLOBAL:
                self.found[path] = value
            return []
        if not _may_hold(kind):
            return []
        if "DataCollatorForLanguageModeling" in _names(kind):
            value.seed = value.generator = None  # its generator would go by the worker
        wide = _is_wide(value)
        watched = watched or runs_code(kind)
        if watched and (not wide or _is_cache(value)):
            self._watched[path] = _Watched.of(value)
        if wide and kind in _CONTAINERS and _LEAVES.issuperset(map(type, _values(value))):
            return []
        return [
            ((*path, name), part, watched and not wide)
            for name, part in _parts(value)
            if type(part) not in _LEAVES and not (wide and _is_plain(part, 3))
        ]


def _has_moved(was: _Watched, now: _Watched) -> bool:
    places = {at: name for name, at in was.parts.items()}
    shifted = (places.get(at, name) != name for name, at in now.parts.items())
    return len(was.held) != len(now.held) or any(shifted)


def _is_under(path: Path, places: set[Path]) -> bool:
    return bool(places) and any(path[: end + 1] in places for end in range(len(path)))


def _ids_in(*holders: object) -> bytes:
    return cpython.addresses(gc.get_referents(*holders))


def _parts(value: Any) -> Iterator[tuple[object, object]]:
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        yield "", getattr(value, "__dict__", None)
        items = list(dict.items(value)) if issubclass(kind, dict) else enumerate(value)
        for at, (key, part) in enumerate(items):
            yield key if type(key) in (int, str) else _text_of(key) or at, part
    elif kind is functools.partial:
        yield from enumerate((value.func, *value.args, *value.keywords.values()))
    elif kind is MethodType:
        yield "self", value.__self__
    elif kind is FunctionType:
        for at, cell in enumerate(value.__closure__ or ()):
            yield from ((at, part) for _, part in _parts(cell))
        yield from enumerate((value.__closure__, value.__defaults__, value.__kwdefaults__), -3)
    elif kind is CellType:
        with suppress(ValueError):  # its variable has no value yet
            yield "", value.cell_contents
    else:
        own = list(getattr(value, "__dict__", {}).items())  # another thread may add to it
        hooks = OrderedDict if issubclass(kind, nn.Module) else None
        yield from ((k, v) for k, v in own if not (type(v) is hooks and "hook" in k and not v))
        for name in _declared(kind):
            yield name, getattr(value, name, None)


def _text_of(key: object) -> str:
    """Empty if it may differ from one process to the next."""
    parts = key if type(key) is tuple else (key,)
    return repr(key) if all(isinstance(p, int | str | np.integer | PurePath) for p in parts) else ""


@_by_kind
def _declared(kind: type) -> list[str]:
    """A class's slots, and the generators that it holds itself."""
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [k for k, v in members if type(v) is MemberDescriptorType or _is_generator(v)]


@_by_kind
def _names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _may_hold(kind: type) -> bool:
    if kind in _FUNCTIONS or issubclass(kind, _CONTAINERS + _HOLDERS):
        return True
    ours = str(kind.__module__).partition(".")[0] not in MACHINERY
    return ours and _names(kind).isdisjoint(("type", "module", "Tensor", "Trainer"))


def _is_generator(value: object) -> bool:
    """Without asking the object for its class, which runs code in a proxy."""
    return not _names(type(value)).isdisjoint(_GENERATORS) and is_generator(value)


def _is_wide(value: Any) -> bool:
    return issubclass(type(value), _CONTAINERS) and len(value) > _WIDE


@_by_kind
def runs_code(kind: type) -> bool:
    """Among samples, only such an object may make a generator later."""
    members = {name for base in kind.__mro__ for name in vars(base)}
    is_object = "__dict__" in members and "keys" not in members and _may_hold(kind)
    return is_object and not members.isdisjoint(("__call__", "__getitem__"))


@_by_kind
def _is_record(kind: type) -> bool:
    """Such as a dataclass, which has no generator but in its fields."""
    is_passive = _may_hold(kind) and not (runs_code(kind) or kind in _FUNCTIONS)
    declares = any(_is_generator(getattr(kind, name, None)) for name in _declared(kind))
    return is_passive and not declares and _names(kind).isdisjoint(_GENERATORS)


def _is_cache(container: Any) -> bool:
    """Of generators, or of what may make one. It is watched however long it is."""
    kinds = set(map(type, _values(container)))
    return kinds == {type(None)} or any(
        runs_code(kind) or not _names(kind).isdisjoint(_GENERATORS) for kind in kinds
    )


def _is_plain(value: Any, depth: int) -> bool:
    """A quick way past the usual samples, which takes no memory."""
    if depth and type(value) in _CONTAINERS:
        values = _values(value)
    elif depth and _is_record(type(value)):  # vars() would make a dict for each
        values = [each for each in gc.get_referents(value) if each is not type(value)]
    else:
        return type(value) in _LEAVES
    return _LEAVES.issuperset(map(type, values)) or all(_is_plain(v, depth - 1) for v in values)


def _values(container: Any) -> Iterable[object]:
    values: Iterable[object] = dict.values(container) if isinstance(container, dict) else container
    return values
