"""The samples that an epoch has used so far, which batches of another size must leave out."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from xxhash import xxh3_64_intdigest


class Tally:
    """Counts them, with a checksum that no batch size changes. It goes on from its last answer."""

    def __init__(self) -> None:
        self._rest: list[Any] | None = None
        self._batches = self._samples = self._checksum = 0

    def of(self, order: list[Any], rest: list[Any], batches: int, skipped: int) -> tuple[int, int]:
        """Of the first ``skipped`` samples of ``order``, and then so many batches of the rest."""
        if rest is not self._rest or batches < self._batches:
            self._rest, self._batches, self._samples, self._checksum = rest, 0, 0, 0
            self._add(itertools.islice(_samples(order), skipped))
        self._add(_samples(rest[self._batches : batches]))
        self._batches = batches
        return self._samples, self._checksum

    def _add(self, samples: Iterable[Any]) -> None:
        # Another kind of index may have no text that is the same in every process.
        texts = [str(each) if hasattr(each, "__index__") else "" for each in samples]
        self._samples += len(texts)
        self._checksum += sum(xxh3_64_intdigest(text.encode()) for text in texts)
        self._checksum %= 2**48


def without(order: list[Any], samples: int) -> list[Any]:
    """The batches after so many samples. The first may be short."""
    for at, batch in enumerate(order):
        if samples < len(listed(batch)):
            return [batch[samples:], *order[at + 1 :]] if samples else order[at:]
        samples -= len(listed(batch))
    return []


def listed(indices: Any) -> Sequence[Any]:
    return indices if isinstance(indices, list | tuple | range) else [indices]


def _samples(batches: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(listed, batches))
