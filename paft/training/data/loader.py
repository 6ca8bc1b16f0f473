"""A ``DataLoader`` as a job's data: its batches are the microbatches, and its epochs end steps."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from paft.protocol.history import Cursor
from paft.training import accelerated, fingerprints
from paft.training.arguments import whole
from paft.training.data import coordinates, seeding
from paft.training.data.edits import Edits, LateEdits
from paft.training.data.generators import Generators
from paft.training.data.prefetch import OF_WORKERS, Prefetch
from paft.training.data.samplers import Orders
from paft.training.data.seed import Seed
from paft.training.data.source import Data, DataSource
from paft.training.data.used import Tally, listed, without
from paft.training.errors import JobError

_Key = tuple[int, int, Any]  # a seed, that of the data's own generators, and the indices to load


class Loader(Data):
    def __init__(
        self, loader: DataLoader[Any], microbatches: int, size: int | None, most: int | None = None
    ) -> None:
        """``size`` is the batch size that the script gave.

        ``most`` cuts each epoch short, after so many microbatches.
        """
        if isinstance(loader.dataset, IterableDataset):
            raise TypeError(
                f"this DataLoader reads an iterable, a {type(loader.dataset).__name__}, so another "
                "replica could not load its batches by index; make it a shard of a paft.Stream"
            )
        self.loader, self.size, self.most = loader, size, most
        self.microbatches = whole("microbatches", microbatches)
        self.epochs: int | None = None  # after which a trainer's job ends

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        return _Epochs(self, seed, coordinates.of_model(parameters, rank, size))


class _Epochs(DataSource):
    def __init__(self, data: Loader, seed: int | None, where: coordinates.Coordinates) -> None:
        loader = self._loader = data.loader
        self._batches = _Batches(loader)
        # Under seed=, that alone has always fixed the numbers of a loader's generators.
        held = self._batches.generators.own if seed is None else 0
        super().__init__(data.microbatches, Seed(seed, held=held, changed=self._take_seed), where)
        self.generators = self._batches.generators
        self.edits: Edits = Edits(loader.dataset, loader.collate_fn)
        # Accelerate's loaders tell their datasets the epoch, and torch's do not.
        self._tells = accelerated.is_prepared(loader) and hasattr(loader.dataset, "set_epoch")
        self._told: tuple[int, int] | None = None  # the seed of the order, and the epoch
        self._orders, self._most = Orders(loader, self._tell_epoch), data.most
        if (shards := self._orders.shards) not in (1, where.data_ranks):
            raise ValueError(
                f"the loader's {self._orders.names} shares the data among {shards} processes, but "
                f"a replica has {where.data_ranks}; paft does the sharing, so give it all the data"
            )
        self._stride = where.data_ranks // shards  # batches of the order in one microbatch
        self._epoch = self._start = 0  # the one under way, and the number of its first microbatch
        self._skipped: dict[int, int] = {}  # by epoch: samples used in batches of another size
        self._rest: tuple[list[Any], list[Any]] = [], []  # such an order, and what is left of it
        self._tally = Tally()
        self._epochs = data.epochs
        self._checksums: dict[int, str] = {}
        self._expected = ""  # the checksum of that epoch's order in the process that began it
        self.order = {"batch_size": loader.batch_size, "ranks": where.data_ranks}
        if isinstance(loader.dataset, Sized) and len(loader.dataset):
            self.order["length"] = len(loader.dataset)
            found = self._batches.generators.found.values()
            with self.edits.loading():
                self.contents = fingerprints.of_dataset(
                    loader.dataset, found, workers=loader.num_workers
                )
        if not self._length(0):
            raise ValueError("the DataLoader gives no batch")
        if shards == 1 or not where.data_rank:  # a checkpoint has rank 0's
            self.contents["first order"] = self._checksums[0]  # under seed 0, for all to compare
        self._given, self._first_size = data.size, len(listed(self._orders.of(0)[0]))
        self._start_again()
        self._of_samplers = LateEdits(
            self._orders.samplers,
            "but paft draws an epoch's order before the one before it ends, and a restarted "
            "replica lacks the change. Let the sampler go by its set_epoch",
        )
        self._prefetch: Prefetch | None = None
        if workers := loader.num_workers:
            options = {name: getattr(loader, name) for name in OF_WORKERS}
            self._prefetch = Prefetch(self._batches, self.edits, num_workers=workers, **options)

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        (epoch, start), key = self._locate(microbatch), self._key(microbatch)
        self._tell_epoch(epoch)
        if microbatch - start < self.microbatches:
            self._of_samplers.check()
        self.edits.before_batch()
        with self.edits.loading():
            if self._prefetch:
                end = start + self._length(epoch)
                keys = map(self._key, itertools.takewhile(lambda later: later < end, ahead))
                lasting = self._loader.persistent_workers and not self._tells
                batch = self._prefetch.load(key, keys, None if lasting else epoch)
            else:
                batch = self._batches[key]
        return accelerated.place(batch, self._loader)

    def samples(self, microbatch: int) -> tuple[int, ...]:
        indices = self._indices(microbatch, self.coordinates.data_rank)
        return tuple(i for i in listed(indices) if type(i) is int)

    def size(self, microbatches: Iterable[int]) -> int:
        ranks = range(self.coordinates.data_ranks)
        return sum(len(listed(self._indices(m, rank))) for m in microbatches for rank in ranks)

    def close(self) -> None:
        self._prefetch = None
        self._orders.close(self._epoch)

    def end_after(self, epochs: int) -> None:
        self._epochs = epochs

    def epoch(self, cursor: Cursor) -> int:
        return self._locate(cursor.microbatch(0))[0]

    def room(self, cursor: Cursor) -> int:
        epoch, start = self._locate(cursor.microbatch(0))
        if self._epochs is not None and epoch >= self._epochs:
            return 0
        return len(cursor.orphans) + start + self._length(epoch) - cursor.fresh

    def place(self, microbatch: int) -> tuple[int, int, int]:
        epoch, start = self._locate(microbatch)
        whole = self._count(len(self._orders.of(epoch)))
        return epoch, microbatch - start + whole - self._length(epoch), whole

    def commit(self, cursor: Cursor, notes: Sequence[bytes]) -> None:
        if (place := self._locate(cursor.microbatch(0))) != (self._epoch, self._start):
            (self._epoch, self._start), self._expected = place, ""

    def state_dict(self) -> dict[str, Any]:
        order = self._checksums.get(self._epoch, self._expected)
        state = {"epoch": self._epoch, "start": self._start, "order": order}
        return state | ({"skipped": n} if (n := self._skipped.get(self._epoch)) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "epoch" in state:
            self._epoch, self._start = state["epoch"], state["start"]
            self._expected, self._rest = state["order"], ([], [])
            self._skipped = {self._epoch: state.get("skipped", 0)}

    def position(self, cursor: Cursor) -> dict[str, Any]:
        epoch, start = self._locate(cursor.fresh)
        before = (cursor.fresh - start) * self._stride
        order = self._orders.of(epoch)
        skipped = self._skipped.get(epoch, 0)
        used = self._tally.of(order, self._order(epoch), before, skipped)
        return super().position(cursor) | {
            "used": [*used, self._first_size],
            "batch_size": self._given,
        }

    def restore(self, position: dict[str, Any]) -> Cursor:
        if "used" in position and position["used"][2] != self._first_size:
            order = position["order"] | {"batch_size": self.order["batch_size"]}
            cursor = super().restore(position | {"order": order})
            self._resize(cursor, *position["used"])
            if position["batch_size"] != self._given:  # or the script may not know of a change
                self.contents.pop("first order", None)
            return cursor
        cursor = super().restore(position)
        if self.seed.reordered and not self.seed.now.explicit:
            self._expected = ""
        self._length(self._epoch)  # which compares its order
        return cursor

    def start_at(self, step: int) -> Cursor:
        self._epoch, self._start, self._expected, self._skipped = 0, 0, "", {}
        while step >= (steps := -(-self._length(self._epoch) // self.microbatches)):
            self._start += self._length(self._epoch)
            self._epoch, step = self._epoch + 1, step - steps
        return Cursor(self._start + step * self.microbatches)

    def _resize(self, cursor: Cursor, samples: int, checksum: int, size: int) -> None:
        """The rest of the epoch is the new order, without as many samples as were used."""
        order, reordered = self._orders.of(self._epoch), self.seed.reordered
        same = reordered or self._tally.of(order, [], 0, samples) == (samples, checksum)
        if cursor.orphans or not same:
            raise JobError(
                f"the loader's {self._orders.names} gives another order for epoch {self._epoch} "
                f"in batches of {self._first_size} than in batches of {size}, so the {samples} "
                "samples that were used would come again. Change the batch size back until the "
                "epoch ends, or start a new run with resume_from= and another checkpoint_dir"
            )
        self._start, self._expected = cursor.fresh, ""
        self._skipped, self._rest = {self._epoch: samples}, ([], [])
        if self._length(self._epoch) <= 0:  # the loader drops what is left
            self._epoch += 1

    def _tell_epoch(self, epoch: int) -> None:
        if self._tells and self._told != (told := (self._orders.seed, epoch)):
            self._told = told
            with self.edits.loading(), seeding.preserved():
                seeding.seed_host(seeding.derive(self._orders.seed, "dataset", epoch))
                self._loader.dataset.set_epoch(epoch)  # type: ignore[attr-defined]

    def _take_seed(self) -> None:
        if self._orders.seed != self.seed.now.order:
            self._start_again()

    def _start_again(self) -> None:
        self._orders.start_again(self.seed.now.order)
        self._checksums = {}

    def _locate(self, microbatch: int) -> tuple[int, int]:
        """Its epoch, and that one's first microbatch."""
        epoch, start = self._epoch, self._start
        if microbatch < start:
            return epoch - 1, start - self._length(epoch - 1)
        if microbatch >= (end := start + self._length(epoch)):
            epoch, start = epoch + 1, end
        while microbatch > start and microbatch >= (end := start + self._length(epoch)):
            epoch, start = epoch + 1, end  # after a skip
        return epoch, start

    def _length(self, epoch: int) -> int:
        order = self._orders.of(epoch)
        if epoch not in self._checksums:
            self._checksums[epoch] = fingerprints.of_value(order)[:8]
        if epoch == self._epoch and self._expected not in ("", self._checksums[epoch]):
            raise JobError(
                f"the loader's {self._orders.names} gives another order for epoch {epoch} than it "
                "gave when that began. Seed any generator of its own, and keep it and its batch "
                "size unchanged; or start a new run with resume_from= and another checkpoint_dir"
            )
        left = -(-len(self._order(epoch)) // self._stride)
        return self._count(len(order)) - -(-len(order) // self._stride) + left

    def _count(self, batches: int) -> int:
        count = -(-batches // self._stride)
        return count if self._most is None else min(count, self._most)

    def _order(self, epoch: int) -> list[Any]:
        order = self._orders.of(epoch)
        if not (skipped := self._skipped.get(epoch)):
            return order
        if self._rest[0] is not order:
            self._rest = order, without(order, skipped)
        return self._rest[1]

    def _indices(self, microbatch: int, rank: int) -> Any:
        """Ranks for which the epoch has no batch left take its first ones again."""
        epoch, start = self._locate(microbatch)
        order = self._order(epoch)
        return order[((microbatch - start) * self._stride + rank % self._stride) % len(order)]

    def _key(self, microbatch: int) -> _Key:
        rank = self.coordinates.data_rank
        seed = seeding.derive(self.seed, "load", microbatch, rank)
        return seed, self.seed.now.held, self._indices(microbatch, rank)


class _Batches(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self.generators = Generators(self._dataset, self._collate)

    def __getitem__(self, key: _Key) -> Any:
        seed, held, indices = key
        return self.generators.load(seed, partial(self._load, seed, indices), held)

    def _load(self, seed: int, indices: Any) -> Any:
        seeding.seed_host(seed)
        if not self._batched:
            return self._collate(self._dataset[indices])
        if together := getattr(self._dataset, "__getitems__", None):
            return self._collate(together(indices))
        return self._collate([self._dataset[index] for index in indices])
