"""The ``shuffle()`` of a stream from `datasets`, in its order, with a state that restores.

A round fills the buffer, permutes it, and gives half away. The state names the earliest round that
still has a row in the buffer, so a restore reads a few buffers again, and no row is stored.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from datasets import iterable_dataset as library

_Base: Any = library.BufferShuffledExamplesIterable


def _keeping_class(name: str) -> Callable[..., Any]:
    def derive(self: Any, *args: Any, **kwargs: Any) -> Any:
        derived = getattr(_Base, name)(self, *args, **kwargs)
        derived.__class__ = type(self)
        return derived

    return derive


class RestoringBuffer(_Base):  # type: ignore[misc]
    _state_dict: dict[str, Any]
    shift_rngs = _keeping_class("shift_rngs")
    shuffle_data_sources = _keeping_class("shuffle_data_sources")
    shard_data_sources = _keeping_class("shard_data_sources")
    reshard_data_sources = _keeping_class("reshard_data_sources")
    load_state_dict = library._BaseExamplesIterable.load_state_dict  # the buffer's own only warns

    def _init_state_dict(self) -> dict[str, Any]:
        self.ex_iterable._init_state_dict()
        self._state_dict = {"round": None, "given": 0}  # since that round began
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        def take(pieces: list[Any], indices: Any) -> list[Any]:
            rows = [row for piece in pieces for row in piece]
            return [rows[at] for at in indices]

        return self._rounds(lambda: ([row] for row in self.ex_iterable), take, list)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._rounds(
            lambda: (table for _, table in self.ex_iterable.iter_arrow()),
            lambda pieces, indices: library.pa.concat_tables(pieces).take(indices),
            lambda table: [("shuffled", table)],
        )

    def _rounds(
        self,
        read: Callable[[], Iterator[Any]],
        take: Callable[[list[Any], Any], Any],
        items_of: Callable[[Any], list[Any]],
    ) -> Iterator[Any]:
        """A piece is a list of rows or a table, and ``take`` makes one of several."""
        state, rng = self._state_dict or self._init_state_dict(), copy.deepcopy(self.generator)
        gone, skipped = 0, state["given"]
        if start := state["round"]:
            self.ex_iterable.load_state_dict(start["source"])
            rng.bit_generator.state, gone = start["rng"], start["kept"]
        source, pieces, given, number = read(), list[Any](), 0, 0
        came, starts = np.full(gone, -1), {}  # the round in which each row of the buffer came
        while True:
            starts[number], length = (start, given), len(came)
            for piece in source:
                pieces.append(piece)
                if (length := length + len(piece)) >= self.buffer_size:
                    break
            if not length:
                return
            came = np.append(came, np.full(length - len(came), number))
            kept = self.buffer_size // 2 if length >= self.buffer_size else 0
            order, oldest = rng.permutation(length), max(0, int(came.min()))
            # Rows from before a restore were all given away, so any row can stand in for them.
            rows = take(pieces, np.maximum(order - gone, 0))
            starts = {each: starts[each] for each in range(oldest, number + 1)}
            for item in items_of(rows[: length - kept]):
                if (given := given + 1) > skipped:
                    state["round"], state["given"] = starts[oldest][0], given - starts[oldest][1]
                    yield item
            if length < self.buffer_size:
                return
            pieces, came, gone = [rows[length - kept :]], came[order[length - kept :]], 0
            at, number = self.ex_iterable.state_dict(), number + 1
            start = {"source": at, "rng": rng.bit_generator.state, "kept": kept}
