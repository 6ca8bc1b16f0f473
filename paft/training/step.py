"""One step, as the training script sees it."""

import math
from collections.abc import Iterator
from typing import Any, SupportsFloat

from paft.training.errors import JobError
from paft.training.inner_loop import InnerLoop


class Step:
    """Iterate over it for this replica's batches. When that loop ends, the step is committed."""

    def __init__(self, loop: InnerLoop) -> None:
        self._loop = loop

    @property
    def number(self) -> int:
        """From 1."""
        return self._loop.number

    @property
    def size(self) -> int:
        """The samples in the step over the whole job; microbatches, if ``data`` is an integer.

        It varies only with ``on_failure="shrink"``, and is final once the step is committed.
        """
        return self._loop.size

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each recorded value over the whole job."""
        if self._loop.metrics is None:
            raise JobError("step.metrics is known only once the inner loop has ended")
        return self._loop.metrics

    def record(self, **values: SupportsFloat) -> None:
        """Record numbers or one-element tensors for the current batch."""
        self._require_batch("record")
        for name, value in values.items():
            self._loop.work.records.record(name, value)

    def weight(self, weight: SupportsFloat, /) -> None:
        """Weight the current batch in the gradient and the metrics. Call it before backward."""
        self._require_batch("weight")
        if not 0 <= (value := float(weight)) < math.inf:
            raise ValueError(f"step.weight() takes a finite number from 0 up, not {value}")
        self._loop.work.weigh(value)

    def __iter__(self) -> Iterator[Any]:
        if self._loop.begun:
            raise JobError(f"the batches of step {self.number} can be iterated over only once")
        self._loop.begin()
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        try:
            while batch := self._loop.next_batch():
                yield batch.value
        finally:
            self._loop.interrupt()

    def _require_batch(self, method: str) -> None:
        if self._loop.committed or not self._loop.work.entry:
            raise JobError(f"call step.{method}() inside the inner loop, `for batch in step:`")
