"""A step's count of tokens, which every microbatch's loss is divided by.

Each replica loads its share of the next step early, and tells the others its counts with this
step's commit. So nobody loads the others' microbatches, except in the first step of a life or
an epoch.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from paft.integrations.sources import Wrapped
from paft.protocol.history import Cursor
from paft.protocol.plans import TrainPlan
from paft.training.data import seeding
from paft.training.data.source import Data, forecast

_NOTE = msgspec.msgpack.Decoder(tuple[bytes, dict[int, float]])


class Counted(Wrapped):
    def __init__(
        self, data: Data, count: Callable[[Any], tuple[Any, float | None]], *, skips: bool = True
    ) -> None:
        """``count`` gives the batch to train on, and its items if the loss is divided by them.

        Without ``skips``, a job that starts from a trainer's folder reads the data from its start.
        """
        super().__init__(data)
        self._skips = skips
        self._count, self._counts_items = count, True
        self._counts: dict[int, float] = {}
        self._held: dict[int, Any] = {}
        self._edits = 0  # to the dataset, when those were loaded

    def start_at(self, step: int) -> Cursor:
        return self.inner.start_at(step if self._skips else 0)

    def total(self, microbatches: Sequence[int]) -> float | None:
        if self._drop_if_edited():
            self._counts = {}
        self._hold(microbatches, iter(()))
        return (
            math.fsum(map(self._counts.__getitem__, microbatches)) if self._counts_items else None
        )

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        self._drop_if_edited()
        if microbatch in self._held:
            return self._held.pop(microbatch)
        return self._count(self.inner.load(microbatch, ahead))[0]

    def note(self, plan: TrainPlan) -> bytes:
        note = self.inner.note(plan)  # first, as a stream may read the next step in it
        cursor = plan.state.cursor.after(plan.count)
        count = min(self.microbatches, self.room(cursor) or self.microbatches)
        # Nobody has a share of what lies past a short step.
        others = range(plan.count, count)[plan.index :: plan.size]
        share = [position for position in (*plan.share, *others) if position < count]
        # A callback may change the data between epochs.
        begins_epoch = (place := self.place(cursor.microbatch(0))) and not place[1]
        own = [] if begins_epoch else list(map(cursor.microbatch, share))
        self._hold(own, forecast(cursor.after(count), count, share))
        counts = {each: self._counts[each] for each in own if self._counts_items}
        return msgspec.msgpack.encode((note, counts))

    def commit(self, cursor: Cursor, notes: Sequence[bytes]) -> None:
        heard = list(map(_NOTE.decode, notes))
        self.inner.commit(cursor, [note for note, _ in heard])
        self._counts = {each: count for _, counts in heard for each, count in counts.items()}
        self._held = {each: batch for each, batch in self._held.items() if each >= cursor.fresh}

    def _drop_if_edited(self) -> bool:
        before, self._edits = self._edits, self.edits.look() if self.edits else 0
        if self._edits != before:
            self._held = {}
        return self._edits != before

    def _hold(self, microbatches: Sequence[int], later: Iterator[int]) -> None:
        wanted = [each for each in microbatches if each not in self._counts]
        if not (wanted and self._counts_items):
            return
        with seeding.preserved():
            for done, microbatch in enumerate(wanted, 1):
                batch = self.inner.load(microbatch, itertools.chain(wanted[done:], later))
                self._held[microbatch], count = self._count(batch)
                if count is None:
                    self._counts_items = False
                    return
                self._counts[microbatch] = count
