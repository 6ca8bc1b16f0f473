"""One pass over held-out data, shared among the replicas."""

from collections.abc import Callable, Iterator, Sized
from typing import Any, SupportsFloat

import msgspec
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from paft.training import fingerprints, metrics
from paft.training.arguments import weight_of, whole
from paft.training.data import seeding
from paft.training.data.generators import Generators
from paft.training.data.source import DataSource
from paft.training.errors import JobError
from paft.training.metrics import MicrobatchRecord, MicrobatchRecords
from paft.training.tasks import Tasks

_MOST_ITEMS = 1024  # runs of microbatches, whose results every replica gets
_SUMS = msgspec.msgpack.Decoder(dict[str, tuple[float, float]])


class Evaluation:
    """Iterate over it for this replica's batches. When that loop ends, all have ``metrics``."""

    def __init__(
        self,
        tasks: Tasks,
        source: DataSource,
        dataset: Any,
        microbatch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | DataLoader) or not indexable:
            raise TypeError(
                "job.evaluate() needs a dataset with __len__ and __getitem__, not a "
                f"{type(dataset).__name__}; give it a loader's dataset, or a list of the samples"
            )
        if not len(dataset):
            raise ValueError("the dataset to evaluate on is empty")
        self._dataset, self._collate = dataset, collate_fn or default_collate
        self._generators = Generators(dataset, collate_fn)
        self._size, self._source = whole("microbatch_size", microbatch_size), source
        self._count = -(-len(dataset) // (self._size * source.coordinates.data_ranks))
        label = f"{len(dataset)} {self._size} {fingerprints.of_tables(dataset)}"
        self._items = min(self._count, _MOST_ITEMS)
        self._task = tasks.begin(label, self._items)
        self._records = MicrobatchRecords()
        self._record: MicrobatchRecord | None = None
        self._metrics: dict[str, float] | None = None
        self._begun = False

    @property
    def metrics(self) -> dict[str, float]:
        """The weighted mean of each recorded value over the whole pass."""
        if self._metrics is None:
            raise JobError("evaluation.metrics is known only once its loop has run to its end")
        return self._metrics

    def record(self, **values: SupportsFloat) -> None:
        """Record numbers or one-element tensors for the current batch."""
        self._current("record")
        for name, value in values.items():
            self._records.record(name, value)

    def weight(self, weight: SupportsFloat, /) -> None:
        """Weight the current batch. By default it counts by its samples."""
        self._current("weight").weight = weight_of("evaluation", weight)

    def __iter__(self) -> Iterator[Any]:
        if self._begun:
            raise JobError("an evaluation can be iterated over only once; make another")
        self._begun = True
        return self._batches()

    def _current(self, method: str) -> MicrobatchRecord:
        if not self._record:
            raise JobError(f"call evaluation.{method}() inside `for batch in evaluation:`")
        return self._record

    def _batches(self) -> Iterator[Any]:
        with seeding.preserved():
            for item in self._task:
                self._records = MicrobatchRecords()
                first, end = (at * self._count // self._items for at in (item, item + 1))
                for microbatch in range(first, end):
                    yield from self._batch(microbatch)
                sums = metrics.add_up(self._records.entries()).metrics
                ranks = self._task.ranks.gather(msgspec.msgpack.encode(sums), bytes)
                self._task.done[item] = np.frombuffer(msgspec.msgpack.encode(ranks), np.uint8)
        items = (msgspec.msgpack.decode(result.data) for result in self._task.results)
        parts = [_SUMS.decode(part) for ranks in items for part in ranks]
        self._metrics = metrics.means(metrics.pool(parts))

    def _batch(self, microbatch: int) -> Iterator[Any]:
        where, seed = self._source.coordinates, self._source.seed
        start = (microbatch * where.data_ranks + where.data_rank) * self._size
        indices = range(start, min(start + self._size, len(self._dataset)))
        self._task.progress()
        seeding.seed_all(own := seeding.derive(seed, "evaluation", start, where.stage))
        self._generators.seed(own)
        # A rank with no sample left must still join its replica's collectives.
        batch = self._collate([self._dataset[index] for index in indices or [0]])
        record = self._record = self._records.begin()
        record.weight = len(indices)
        try:
            yield batch
        finally:
            self._record = None
        if not indices:
            record.weight = 0.0
