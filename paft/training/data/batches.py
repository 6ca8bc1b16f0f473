"""The data of a job: which samples make up each microbatch."""

from collections.abc import Callable, Iterator, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from paft.protocol.history import Cursor
from paft.protocol.plans import TrainPlan
from paft.training import fingerprints
from paft.training.arguments import whole
from paft.training.data import coordinates, order, seeding
from paft.training.data.edits import Edits
from paft.training.data.generators import Generators
from paft.training.data.prefetch import Prefetch
from paft.training.data.ramp import Ramp, microbatches_in
from paft.training.data.samples import Samples
from paft.training.data.seed import Seed
from paft.training.data.source import Allow, Data, DataSource

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Indexable(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


class Batches(Data):
    """An endless run of epochs over ``dataset``, in an order that depends on ``seed`` alone.

    Args:
        dataset: Anything with ``__len__`` and ``__getitem__``.
        batch_size: Samples a step, over the whole job; or a function that gives them for each
            step's number, from 1.
        microbatch_size: Samples a forward pass, on each rank.
        shuffle: Whether each epoch has an order of its own.
        seed: Fixes the order, and the random numbers of loading and of training. By default the
            seed that the script gave torch.
        collate_fn: As for ``DataLoader``.
        num_workers: As for ``DataLoader``.
        mesh: The sub-mesh over which data differs, when not every rank of a replica gets its own
            samples (tensor or pipeline parallelism).
    """

    def __init__(
        self,
        dataset: Indexable,
        *,
        batch_size: int | Callable[[int], int],
        microbatch_size: int,
        shuffle: bool = True,
        seed: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        mesh: "DeviceMesh | None" = None,
    ) -> None:
        indexable = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not indexable:
            raise TypeError(
                f"Batches needs a dataset with __len__ and __getitem__, not an iterable such as "
                f"this {type(dataset).__name__}: any replica must be able to load any sample. For "
                "a stream, use paft.Stream"
            )
        assert isinstance(dataset, Sized)
        if not len(dataset):
            raise ValueError("the dataset is empty")
        self._mesh = mesh
        self._options = _Options(
            dataset,
            len(dataset),
            batch_size if callable(batch_size) else whole("batch_size", batch_size),
            whole("microbatch_size", microbatch_size),
            bool(shuffle),
            None if seed is None else whole("seed", seed, None),
            collate_fn or default_collate,
            whole("num_workers", num_workers, 0),
        )
        self._options.microbatches(1)

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        where = coordinates.of_batches(self._mesh, parameters, rank, size)
        return _Samples(self._options, self._options.seed if seed is None else seed, where)


class _Options(NamedTuple):
    dataset: Indexable
    length: int
    batch_size: int | Callable[[int], int]
    microbatch_size: int
    shuffle: bool
    seed: int | None
    collate: Callable[[list[Any]], Any]
    workers: int

    def microbatches(self, ranks: int) -> int:
        """How many a step has, when ``ranks`` of a replica each take their own samples."""
        if callable(self.batch_size):
            return 1
        return microbatches_in("batch_size", self.batch_size, self.microbatch_size, ranks)


class _Samples(DataSource, Dataset[Any]):
    """As a dataset, its items are this rank's collated microbatches."""

    def __init__(self, batches: _Options, seed: int | None, where: coordinates.Coordinates) -> None:
        self._generators = Generators(batches.dataset, batches.collate)
        own = Seed(
            seed, held=self._generators.own, order=batches.seed or 0, changed=self._take_seed
        )
        super().__init__(batches.microbatches(where.data_ranks), own, where)
        self._batches, self.generators = batches, self._generators
        self.unit = batches.microbatch_size * where.data_ranks
        if callable(batches.batch_size):
            self.ramp = Ramp(batches.batch_size, batches.microbatch_size, where.data_ranks)
        self.order = {
            "length": batches.length,
            "shuffle": batches.shuffle,
            "seed": batches.seed or 0,
        }
        found = self._generators.found.values()
        self.contents = fingerprints.of_dataset(batches.dataset, found, workers=batches.workers)
        self.edits: Edits = Edits(batches.dataset, batches.collate)
        self._samples = Samples(batches.dataset, batches.collate, own)
        self._latest: tuple[int, tuple[int, ...]] = (-1, ())
        self._prefetch: Prefetch | None = None

    def samples(self, microbatch: int) -> tuple[int, ...]:
        if self._latest[0] != microbatch:
            batches, offsets = self._batches, self._offsets(microbatch)
            if batches.shuffle:
                indices = order.indices(offsets, batches.length, self.order["seed"])
            else:
                indices = [offset % batches.length for offset in offsets]
            self._latest = microbatch, tuple(indices)
        return self._latest[1]

    def __getitem__(self, microbatch: int) -> Any:
        offsets, indices = self._offsets(microbatch), self.samples(microbatch)
        seed = seeding.derive(self.seed, "load", offsets.start)
        load = partial(self._samples.load, offsets, indices)
        return self._generators.load(seed, load, self.seed.now.held)

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        self.edits.before_batch()
        with self.edits.loading():
            if not (workers := self._batches.workers):
                return self[microbatch]
            self._prefetch = self._prefetch or Prefetch(self, self.edits, num_workers=workers)
            return self._prefetch.load(microbatch, ahead)

    def begin(self, steps: range, allow: Allow) -> None:
        if self.ramp:
            self.ramp.begin(steps.stop)

    def note(self, plan: TrainPlan) -> bytes:
        if self.ramp:
            self.ramp.check(plan.step)
        return b""

    def start_at(self, step: int) -> Cursor:
        if self.ramp:
            return Cursor(sum(map(self.ramp.of, range(1, step + 1))))
        return super().start_at(step)

    def restore(self, position: dict[str, Any]) -> Cursor:
        if self.seed.reordered and self._batches.seed is None:  # it is still the same data
            position = position | {"order": position["order"] | {"seed": self.order["seed"]}}
        return super().restore(position)

    def close(self) -> None:
        self._prefetch = None

    def _take_seed(self) -> None:
        self._latest, self._prefetch = (-1, ()), None  # its workers have the seed of before
        if self._batches.seed is None and self._batches.shuffle:
            self.order["seed"] = self.seed.now.order

    def _offsets(self, microbatch: int) -> range:
        size = self._batches.microbatch_size
        start = microbatch * self.unit + self.coordinates.data_rank * size
        return range(start, start + size)
