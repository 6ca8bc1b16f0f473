"""The training loader, where it differs from one process's under DDP."""

import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from paft.training.data.prefetch import options_of
from paft.training.data.samplers import Orders


def of_rank(trainer: Any, loader: DataLoader[Any], processes: int) -> tuple[DataLoader[Any], int]:
    """A loader over a map-style dataset as the job is to read it, and its microbatches an epoch.

    Each rank stands for that many ``processes`` of DDP's.
    """
    place, batches = trainer.distributed_sampler_kwargs, loader.batch_sampler
    ranks = place["num_replicas"]
    sampler: _Own | _Shares
    if isinstance(loader.sampler, DistributedSampler) or Orders(loader).shards > 1:
        return loader, len(loader)  # the script shares the data among the ranks itself
    if not trainer._accelerator_connector.use_distributed_sampler:
        sampler = _Own(loader.sampler if batches is None else batches, ranks)
    elif type(batches) is BatchSampler:
        sampler = _Shares(loader, batches, ranks, place["rank"], processes)
    else:  # the job deals its batches out whole
        return loader, -(-len(loader) // ranks)
    order: dict[str, Any] = {"batch_sampler": sampler}
    if batches is None:
        order = {"sampler": sampler, "batch_size": None}
    return DataLoader(loader.dataset, **order, **options_of(loader)), len(sampler)


def warn_if_unshuffled(trainer: Any, loader: DataLoader[Any]) -> None:
    """For replicas of one rank, which read a loader as one process of Lightning's would."""
    in_order = isinstance(getattr(loader.batch_sampler, "sampler", None), SequentialSampler)
    if in_order and trainer._accelerator_connector.use_distributed_sampler:
        warnings.warn(
            "under DDP Lightning shuffles a training loader that has shuffle=False, but paft "
            "keeps its order; give it shuffle=True, or the Trainer use_distributed_sampler=False",
            stacklevel=2,
        )


class _Own:
    """A rank takes all of its loader's batches, as Lightning was told not to share them."""

    def __init__(self, sampler: Any, ranks: int) -> None:
        self.sampler, self.num_replicas = sampler, ranks

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        yield from self.sampler


class _Shares:
    """The batches that Lightning would give the processes for which a rank stands, in turn."""

    def __init__(
        self, loader: DataLoader[Any], batches: BatchSampler, ranks: int, rank: int, processes: int
    ) -> None:
        plain = isinstance(batches.sampler, RandomSampler | SequentialSampler)
        self.sampler: Any = range(len(loader.dataset)) if plain else batches.sampler  # type: ignore[arg-type]
        self.num_replicas, self._processes = ranks, range(rank, ranks * processes, ranks)
        self._batching = batches.batch_size, batches.drop_last
        self._seed, self._epoch = int(os.environ.get("PL_GLOBAL_SEED", 0)), 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return sum(map(len, self._shares(self.sampler)))

    def __iter__(self) -> Iterator[list[Any]]:
        order = list(self.sampler)
        for batches in zip(*self._shares(order), strict=True):
            yield from ([order[at] for at in batch] for batch in batches)

    def _shares(self, order: Any) -> Iterator[BatchSampler]:
        for process in self._processes:
            share = DistributedSampler[int](order, self._processes.stop, process, seed=self._seed)
            share.set_epoch(self._epoch)
            yield BatchSampler(share, *self._batching)


class StandIn:
    def __init__(self, loader: Any, length: int, fetch: Callable[[], Any]) -> None:
        self._length, self._fetch = length, fetch
        for name in "dataset", "batch_size", "num_workers", "collate_fn":  # as scripts ask for them
            setattr(self, name, getattr(loader, name, None))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self._fetch()
