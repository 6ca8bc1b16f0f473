"""Lightning's batches as a job's steps.

Every replica takes every batch through the hooks before ``training_step``, and holds it. At a
step's last batch the job's inner loop runs this replica's share, and the later hooks catch up.
"""

import copy
from abc import ABC
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch import Tensor

from paft.integrations.driver import Driver, refuse
from paft.integrations.lightning import library
from paft.integrations.lightning.logged import Logged
from paft.integrations.patches import replaced
from paft.integrations.sources import Wrapped
from paft.protocol.history import Cursor
from paft.training.data import coordinates, seeding
from paft.training.data.source import Data, DataSource
from paft.training.errors import JobError
from paft.training.inner_loop import InnerLoop


class Held(Wrapped):
    """The inner loop gets no batch from this, as Lightning has fetched them all."""

    def __init__(self, data: Data, first: int, *, own: bool) -> None:
        """``first`` counts the whole steps in the data before the trainer's present place.

        Each rank reads all of data that is its ``own``, as Lightning's do an iterable.
        """
        super().__init__(data)
        self._first, self._own = first, own

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        super()._open(seed, *(((), 0, 1) if self._own else (parameters, rank, size)))
        self.coordinates = coordinates.of_model(parameters, rank, size)
        return self

    def load(self, microbatch: int, ahead: Iterator[int]) -> None:
        return None

    def start_at(self, step: int) -> Cursor:
        return self.inner.start_at(max(self._first, step))

    def fetch(self, microbatch: int) -> Any:
        batch = self.inner.load(microbatch, count(microbatch + 1))
        rank = filter(None, [self.coordinates.data_rank])
        seeding.seed_all(seeding.derive(self.seed, "hooks", microbatch, *rank))
        return batch


class Steps:
    def __init__(self, trainer: Any, driver: Driver, logged: Logged) -> None:
        self._trainer, self._driver, self._logged = trainer, driver, logged
        self._optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        self._package = library.of(trainer)
        self._pending: deque[int] = deque()
        self._held: list[tuple[int, dict[str, Any]]] = []
        self.muted = ExitStack()  # a held batch's on_train_batch_end

    def next_microbatch(self) -> int:
        trainer = self._trainer
        batch, size = trainer.fit_loop.epoch_loop.batch_idx + 1, trainer.accumulate_grad_batches
        if not self._pending:
            loop = self._driver.advance()
            self._pending.extend(loop.microbatches)
            fits = len(self._pending) == min(size, trainer.num_training_batches - batch)
        else:
            fits = batch % size == len(self._held)
        if not fits or (not self._held and batch % size):
            raise JobError(
                f"batch {batch} of epoch {trainer.current_epoch} is not where the data is: the "
                "loader must not yield None, "
                "on_train_batch_start must not return -1, and accumulate_grad_batches must stay"
            )
        return self._pending.popleft()

    def run(self, optimizer: Any, index: int, kwargs: dict[str, Any]) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        call = self._package.trainer.call
        self._held.append((index, kwargs))
        if self._pending:
            self.muted.enter_context(replaced(trainer, callbacks=[]))
            self.muted.enter_context(replaced(module, on_train_batch_end=None))
            return {}
        held, self._held = self._held, []
        self._optimization._make_zero_grad_fn(held[0][0], optimizer)()
        loop = self._driver.loop
        assert loop
        done = self._driver.compute(lambda at, _: self._compute(loop, optimizer, held[at][1]))
        for (earlier, given), (output, calls) in zip(held, done, strict=True):
            self._logged.replay(calls, given["batch"])
            if earlier != index:
                arguments = "on_train_batch_end", output, given["batch"], earlier
                call._call_callback_hooks(trainer, *arguments)
                call._call_lightning_module_hook(trainer, *arguments)
                trainer._logger_connector.on_batch_end()
                trainer._logger_connector._first_loop_iter = False
        self._logged.reduce_step([calls for _, calls in done])
        losses = deque([next((out["loss"] for out, _ in reversed(done) if out), None)])

        def closure() -> Any:
            again = f"{type(optimizer).__name__}'s second call of its closure"
            refuse({again: (not losses, "a step's gradients are computed once")})
            return losses.pop()

        self._optimization._optimizer_step(index, closure)
        result: dict[str, Any] = done[-1][0]
        return result

    def _compute(self, loop: InnerLoop, optimizer: Any, kwargs: dict[str, Any]) -> Any:
        # A batch may be computed twice, and training_step may change the one that it gets.
        kwargs = apply_to_collection(kwargs, (_Movable, np.ndarray), _copy, allow_frozen=True)
        with self._logged.held() as calls:
            result = self._optimization._training_step(kwargs)
            if result.closure_loss is None:
                loop.work.weigh(0.0)
                return {}, calls
            self._optimization._make_backward_fn(optimizer)(result.closure_loss)
        return result.asdict() if self._wants_outputs() else {"loss": result.loss}, calls

    def _wants_outputs(self) -> bool:
        """They can be large, and only the script's own hook reads more than the loss."""
        hook, trainer, package = "on_train_batch_end", self._trainer, self._package
        is_overridden = package.utilities.model_helpers.is_overridden
        own = [c for c in trainer.callbacks if not type(c).__module__.startswith(library.NAMES)]
        return is_overridden(hook, trainer.lightning_module, package.LightningModule) or any(
            is_overridden(hook, each, package.Callback) for each in own
        )


class _Movable(ABC):  # noqa: B024
    """What Lightning takes to a device."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return callable(getattr(kind, "to", None))


def _copy(part: Any) -> Any:
    return part.clone() if hasattr(part, "clone") else copy.copy(part)
