"""Loads microbatches ahead of their use, in loader workers."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset


class Prefetch:
    """Bets that the forecast holds, and starts over when it has not."""

    def __init__(self, microbatches: Dataset[Any], workers: int) -> None:
        self._sampler = _Sampler()
        self._expected: Iterator[int] = iter(())
        self._loaded: Iterator[Any] = iter(())
        self._loader = DataLoader(
            microbatches,
            batch_size=None,
            sampler=self._sampler,
            num_workers=workers,
            collate_fn=_unchanged,
            persistent_workers=True,
        )

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        if next(self._expected, None) != microbatch:
            self._expected, wanted = itertools.tee(ahead)
            self._sampler.microbatches = itertools.chain([microbatch], wanted)
            self._loaded = iter(self._loader)
        return next(self._loaded)


class _Sampler:
    microbatches: Iterator[int]

    def __iter__(self) -> Iterator[int]:
        return self.microbatches


def _unchanged(batch: Any) -> Any:
    return batch
