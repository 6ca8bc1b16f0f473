"""The prompts of a trainer that generates, as a job's data.

TRL's loader gives a whole generation batch, again for every microbatch that trains on it. Here a
microbatch holds one slice of it, so an epoch's order does not grow with the size of the job.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from paft.integrations.patches import replaced
from paft.integrations.sources import Wrapped
from paft.protocol.history import Cursor
from paft.training.data.prefetch import options_of
from paft.training.data.samplers import layers
from paft.training.data.source import Data
from paft.training.errors import JobError


def loader_of(trainer: Any, own: Callable[[], Any]) -> Any:
    """``own`` is the trainer's ``get_train_dataloader``."""
    size, slices = trainer._train_batch_size, trainer.args.steps_per_generation
    streams = isinstance(trainer.train_dataset, IterableDataset)
    with (
        replaced(trainer, _train_batch_size=size if streams else size * slices),
        replaced(trainer.args, steps_per_generation=1),
    ):
        whole = own()
    if streams:
        return whole
    sliced = _Sliced(whole.batch_sampler, size, slices)
    return DataLoader(whole.dataset, batch_sampler=sliced, **options_of(whole))


class _Sliced:
    def __init__(self, batches: Any, size: int, slices: int) -> None:
        self.batch_sampler, self._size, self._slices = batches, size, slices

    def __len__(self) -> int:
        return len(self.batch_sampler) * self._slices

    def __iter__(self) -> Iterator[list[Any]]:
        for batch in self.batch_sampler:
            yield from (batch[at : at + self._size] for at in range(0, len(batch), self._size))

    def set_epoch(self, epoch: int) -> None:
        """TRL's sampler ignores an epoch that it has been through, which a rollback may ask for."""
        for each in layers(self.batch_sampler):
            if type(each).__name__ == "RepeatSampler":
                each.epoch = -1


class Prompts(Wrapped):
    """A batch is only its number, since it trains on completions and not on rows of the data."""

    def __init__(self, data: Data, size: int) -> None:
        super().__init__(data)
        self._size = size

    def load(self, microbatch: int, ahead: Iterator[int]) -> dict[str, int]:
        return {"microbatch": microbatch}

    def restore(self, position: dict[str, Any]) -> Cursor:
        if position.get("batch_size", size := self._size) != size:
            raise JobError(
                "the checkpoint's generations are cut for per_device_train_batch_size="
                f"{position['batch_size']}, not {size}; change that back"
            )
        return self.inner.restore(position)

    def rows(self, microbatches: range) -> list[Any]:
        later = (iter(microbatches[done:]) for done in range(1, len(microbatches) + 1))
        return [row for batch in map(self.inner.load, microbatches, later) for row in batch]
