"""The generators that a dataset or a collator holds. Their draws must not depend on who loads."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from paft.training.data import seeding
from paft.training.data.search import Path, Search
from paft.training.data.seeding import kept
from paft.training.errors import JobError

T = TypeVar("T")

# Those that loading has made. Only some processes have them, so no search may count on them.
_LAZY: dict[int, object] = {}

_TRIES = 10  # to load a batch with every generator seeded
_HISTORY = (
    "exact=True cannot hold: the dataset keeps random generators in {}, so their numbers depend "
    "on what each process has loaded. Keep them in a dict by name or number that drops the least "
    "recently used, or draw from the global generators"
)


class Generators:
    exact = False  # whether to refuse draws that depend on the process

    def __init__(self, *holders: object) -> None:
        self._holders, self._search = holders, Search(holders)
        first = {path: each for path, each in self.found.items() if id(each) not in _LAZY}
        seeds = [0 if is_unseeded(each) else fingerprint(each) for each in first.values()]
        self.own = seeding.derive(0, "own", *seeds) if seeds else 0  # stands for their seeds
        # Each one's number, and that of the first with its seed: the script means those to agree.
        twins: dict[int, int] = {}
        self._numbers = {
            path: (number, twins.setdefault(seed or number, number))
            for number, (path, seed) in enumerate(zip(first, seeds, strict=True))
        }

    def __getstate__(self) -> object:
        """For a loader worker that is spawned, and has other objects."""
        return self._holders, self._numbers, self.exact

    def __setstate__(self, state: Any) -> None:
        self._holders, self._numbers, self.exact = state
        self._search = Search(self._holders)

    @property
    def found(self) -> dict[Path, Any]:
        return self._search.found

    def seed(self, value: int, own: int = 0) -> None:
        """``own`` is that of the process in which the run began, or 0 if it does not count."""
        self._refresh()
        for path, generator in self.found.items():
            number, twin = self._numbers[path]
            numbers = (twin, own) if own else (number,)
            reseed(generator, seeding.derive(value, "held generator", *numbers))

    def load(self, value: int, load: Callable[[], T], own: int = 0) -> T:
        """Call ``load`` under that seed, and leave the generators as they were."""
        self._refresh()
        before: set[Path] = set()
        for _ in range(_TRIES):
            with kept(seeded := list(self.found.values())):
                if seeded:
                    self.seed(value, own)
                batch = load()
            # A generator that it has made had no seed of ours, as it would where a cache holds it.
            # One that is made in every try draws the same in every process.
            self._refresh()
            known = set(map(id, seeded))
            made = {path for path, each in self.found.items() if id(each) not in known}
            if self.exact and any(map(self._search.is_in_moving_list, made)):
                raise JobError(_HISTORY.format("a list or deque that grows or shifts"))
            if not made or made == before:
                return batch
            before = made
        if self.exact:
            raise JobError(_HISTORY.format("a cache that one microbatch keeps turning over"))
        return batch

    def _refresh(self) -> None:
        self._search.refresh()
        new = self.found.keys() - self._numbers.keys()
        for path in new:
            number = xxh3_64_intdigest(repr(path).encode())
            self._numbers[path], _LAZY[id(self.found[path])] = (number, number), self.found[path]


def reseed(generator: Any, value: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(value)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(value).state
    else:
        generator.seed(value >> 32)


def fingerprint(generator: Any) -> int:
    """Of its state, which stays as it is."""
    if isinstance(generator, torch.Generator):
        return xxh3_64_intdigest(generator.get_state().numpy().tobytes())
    with kept([generator]):
        return int(generator.random() * 2**53)


def is_unseeded(generator: Any) -> bool:
    """Of the libraries, only numpy shows that: it has then taken 128 bits from the system."""
    sequence = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return isinstance(entropy := getattr(sequence, "entropy", 0), int) and entropy >= 2**64
