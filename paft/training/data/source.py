"""Turns a microbatch's index into the batch that the inner loop yields."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset

from paft.protocol.messages import Cursor, Plan
from paft.training import fingerprints
from paft.training.data import seeding
from paft.training.data.batches import Batches
from paft.training.data.coordinates import Coordinates
from paft.training.errors import JobError


class Feed:
    """The integer form of ``data``: a batch is its own index."""

    def __init__(self, microbatches: int, seed: int, coordinates: Coordinates) -> None:
        self.microbatches, self.seed, self.coordinates = microbatches, seed, coordinates
        self.unit = 1  # samples in a microbatch, over the replica's ranks
        self.order: dict[str, Any] = {}  # all that decides which sample stands at an offset
        self.contents: dict[str, str] = {}  # fingerprints of the samples

    def samples(self, microbatch: int) -> tuple[int, ...]:
        return ()

    def load(self, plan: Plan, positions: Sequence[int]) -> Any:
        """The batch at ``positions[0]``. The other positions come next."""
        assert plan.state
        return plan.state.cursor.microbatch(positions[0])

    def load_apart(self, microbatch: int) -> Any:
        """A batch out of turn."""
        return microbatch

    def close(self) -> None:
        pass

    def position(self, cursor: Cursor) -> dict[str, Any]:
        """The data position as it is stored, in samples, so that microbatches may change size."""
        orphans = [microbatch * self.unit for microbatch in cursor.orphans]
        return {
            "next": cursor.fresh * self.unit,
            "orphans": orphans,
            "unit": self.unit,
            "order": self.order,
        }

    def cursor(self, position: dict[str, Any]) -> Cursor:
        if position["order"] != self.order:
            raise JobError(
                f"the checkpoint was trained on other data ({_spell(position['order'])}; now "
                f"{_spell(self.order)}), so its place in the epoch means nothing. Change that "
                "back, or start a new run from it with resume_from= and another checkpoint_dir"
            )
        used, unit, orphans = position["next"], position["unit"], position["orphans"]
        if used % self.unit or (orphans and unit % self.unit):
            raise JobError(
                f"the checkpoint stopped after {used} samples in microbatches of {unit} over a "
                f"replica's ranks, and microbatches of {self.unit} cannot go on from there "
                f"without repeating or skipping samples; choose a size that divides {unit}"
            )
        parts = range(unit // self.unit)
        return Cursor(used // self.unit, tuple(o // self.unit + i for o in orphans for i in parts))


def _spell(order: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in order.items()) or "microbatch indices"


class SampleFeed(Feed, Dataset[Any]):
    """``Batches``. As a dataset, its items are this rank's collated microbatches."""

    def __init__(self, batches: Batches, seed: int, coordinates: Coordinates) -> None:
        super().__init__(batches._microbatches(coordinates.data_ranks), seed, coordinates)
        self._batches = batches
        self.unit = batches._microbatch_size * coordinates.data_ranks
        self.order = {"length": batches._length, "shuffle": batches._shuffle, "seed": batches._seed}
        self.contents = {"tables": fingerprints.of_tables(batches._dataset)}
        if samples := fingerprints.of_samples(batches._dataset, in_worker=batches._workers > 0):
            self.contents["samples"] = samples
        self._latest: tuple[int, tuple[int, ...]] = (-1, ())
        self._prefetch = _Prefetch(self, batches._workers) if batches._workers else None

    def samples(self, microbatch: int) -> tuple[int, ...]:
        if self._latest[0] != microbatch:
            length, seed = self._batches._length, self._batches._seed
            indices = tuple(
                seeding.shuffled(offset, length, seed)
                if self._batches._shuffle
                else offset % length
                for offset in self._offsets(microbatch)
            )
            self._latest = microbatch, indices
        return self._latest[1]

    def __getitem__(self, microbatch: int) -> Any:
        offsets, items = self._offsets(microbatch), []
        for offset, index in zip(offsets, self.samples(microbatch), strict=True):
            seeding.seed_host(seeding.derive(self.seed, "sample", offset))
            items.append(self._batches._dataset[index])
        seeding.seed_host(seeding.derive(self.seed, "collate", offsets.start))
        return self._batches._collate(items)

    def load(self, plan: Plan, positions: Sequence[int]) -> Any:
        if self._prefetch:
            return self._prefetch.load(plan, positions)
        return self[super().load(plan, positions)]

    def load_apart(self, microbatch: int) -> Any:
        return self._prefetch.load_apart(microbatch) if self._prefetch else self[microbatch]

    def close(self) -> None:
        self._prefetch = None

    def _offsets(self, microbatch: int) -> range:
        size = self._batches._microbatch_size
        start = microbatch * self.unit + self.coordinates.data_rank * size
        return range(start, start + size)


class _Prefetch:
    """Bets that a member's share stays the same, and starts over when it has not."""

    def __init__(self, feed: SampleFeed, workers: int) -> None:
        self._sampler = _Sampler()
        self._expected: Iterator[int] = iter(())
        self._loaded: Iterator[Any] = iter(())
        self._loader = DataLoader(
            feed,
            batch_size=None,
            sampler=self._sampler,
            num_workers=workers,
            collate_fn=_unchanged,
            persistent_workers=True,
        )

    def load(self, plan: Plan, positions: Sequence[int]) -> Any:
        assert plan.state
        if next(self._expected, None) != plan.state.cursor.microbatch(positions[0]):
            self._start(partial(_forecast, plan, tuple(positions)))
        return next(self._loaded)

    def load_apart(self, microbatch: int) -> Any:
        self._start(lambda: iter([microbatch]))
        return next(self._loaded)

    def _start(self, microbatches: Callable[[], Iterator[int]]) -> None:
        self._sampler.microbatches = microbatches
        self._expected = itertools.islice(microbatches(), 1, None)
        self._loaded = iter(self._loader)


class _Sampler:
    microbatches: Callable[[], Iterator[int]]

    def __iter__(self) -> Iterator[int]:
        return self.microbatches()


def _forecast(plan: Plan, positions: tuple[int, ...]) -> Iterator[int]:
    assert plan.state
    cursor = plan.state.cursor
    yield from map(cursor.microbatch, positions)
    cursor = cursor.after(plan.count, plan.missing)
    while True:
        yield from map(cursor.microbatch, plan.share)
        cursor = cursor.after(plan.count)


def _unchanged(batch: Any) -> Any:
    return batch
