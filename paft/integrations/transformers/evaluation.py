"""A ``Trainer``'s evaluations, whose batches the replicas share.

Every replica goes through the library's own loop, so the metrics are the library's. Only the loop's
``prediction_step`` is replaced: it hands out what some replica has computed for that batch.
"""

import copy
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import transformers
from transformers.trainer_utils import has_length

from paft.checkpoint.internal import CheckpointError, image
from paft.integrations.driver import Driver, replaced
from paft.integrations.transformers.progress import TrainerProgress
from paft.training.data.generators import Generators

_LIBRARYS_LOOP = inspect.unwrap(transformers.Trainer.evaluation_loop).__code__


class Evaluation:
    def __init__(self, trainer: Any, driver: Driver, processes: int, *, shares: bool) -> None:
        self._trainer, self._driver, self._shares = trainer, driver, shares
        self._evaluate, self._loop = trainer._evaluate, trainer.evaluation_loop
        self._window = max(32, 4 * processes)  # batches that are loaded, and then shared
        self.by_all = False  # a callback may evaluate on the leader alone

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        def call_event(*args: Any, **kwargs: Any) -> Any:
            with replaced(self, by_all=False):
                return own(*args, **kwargs)

        trainer, own = self._trainer, self._trainer.callback_handler.call_event
        Generators(trainer.data_collator, trainer.eval_dataset).seed(trainer.args.seed)
        with (
            self._driver.allow(trainer.args.ddp_timeout),
            replaced(self, by_all=True),
            replaced(trainer.callback_handler, call_event=call_event),
        ):
            return self._evaluate(*args, **kwargs)

    def loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, driver, loop = self._trainer, self._driver, self._driver.loop
        if not (loop and loop.committed and self.by_all):
            return self._loop(dataloader, *args, **kwargs)
        if driver.weights_differ:
            output = self._loop(dataloader, *args, **kwargs)
            return output._replace(metrics=driver.once(lambda: output.metrics) or output.metrics)
        # Alone, an exact job still needs each batch's own seed. `batch_eval_metrics` is for outputs
        # that are too large to keep.
        shares = self._shares and (loop.plan.size > 1 or loop.work.exact)
        if not shares or trainer.args.batch_eval_metrics:
            return self._loop(dataloader, *args, **kwargs)
        length = len(dataloader) if has_length(dataloader) else None
        name = f"evaluation {kwargs.get('metric_key_prefix')} {length}"
        shared = _Shared(trainer, driver, _Ahead(dataloader, self._window), name)
        with replaced(trainer, prediction_step=shared.step), shared.exits:
            return self._loop(shared.batches, *args, **kwargs)


class _Ahead:
    """A loader that loads several batches before it yields the first of them."""

    def __init__(self, loader: Any, window: int) -> None:
        self._loader, self._window = loader, window
        self.waiting: deque[tuple[Any, bool]] = deque()  # the first is the one that was yielded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self.waiting.clear()
        for batch in self._loader:
            self.waiting.append((batch, last := getattr(self._loader, "end_of_dataloader", False)))
            if last or len(self.waiting) == self._window:
                yield from self._drain()
        yield from self._drain()

    def turn_to(self, index: int) -> Any:
        """Accelerate asks its loader whether a batch is the last, whose padding it then drops."""
        batch, self._loader.end_of_dataloader = self.waiting[index]
        return batch

    def _drain(self) -> Iterator[Any]:
        while self.waiting:
            yield self.turn_to(0)
            self.waiting.popleft()


class _Shared:
    """One pass over a loader. If a batch changes the job's state, such as a list that a subclass
    keeps, or gives what cannot be sent, every replica computes the rest itself."""

    def __init__(self, trainer: Any, driver: Driver, batches: _Ahead, name: str) -> None:
        assert driver.runtime
        self._name = name
        self._trainer, self._driver, self._progress = trainer, driver, TrainerProgress(trainer)
        self.batches, self.exits, self._setup = batches, ExitStack(), driver.runtime.setup
        self._own, self._preprocess = trainer.prediction_step, trainer.preprocess_logits_for_metrics
        self._outputs: deque[Any] = deque()  # of the batches that are waiting
        self._tracker = self._setup.state.tracker
        self._shares = self._computes = True

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code is not _LIBRARYS_LOOP:  # a subclass's loop may edit its batches
            return self._own(*args, **kwargs)
        model, inputs, *rest = args
        predict = partial(self._predict, model, rest, kwargs)
        if self._shares and not self._outputs:
            self._share(predict)
        if not self._shares:
            return predict(inputs)
        sent = self._outputs.popleft()[self._setup.ranks.rank]
        outputs, added = image.from_bytes(sent.numpy().tobytes())
        self._progress.add(added, "eval")
        return outputs

    def _share(self, predict: Callable[[Any], Any]) -> None:
        items = range(len(self.batches.waiting))
        self.exits.close()
        outputs = self._driver.map(partial(self._item, predict), items, self._name)
        # Logits are often large, so they are reduced before they are sent, and not by the loop.
        self.exits.enter_context(replaced(self._trainer, preprocess_logits_for_metrics=None))
        self.batches.turn_to(0)
        self._outputs, self._shares = deque(outputs), all(outputs)

    def _item(self, predict: Callable[[Any], Any], index: int) -> list[torch.Tensor]:
        """What each rank has computed, or nothing if that cannot stand in for computing it."""
        if not self._computes:
            return []
        with self._progress.additions("eval") as added:
            outputs = predict(copy.copy(self.batches.turn_to(index)))
        data = b""
        if not self._tracker.take():
            with suppress(CheckpointError):
                data = image.to_bytes((outputs, added))
        ranks = self._setup.ranks.gather(data, bytes)
        self._computes = all(ranks)
        sent = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in ranks)
        return list(sent) if self._computes else []

    def _predict(self, model: Any, args: Any, kwargs: Any, inputs: Any) -> Any:
        losses, logits, labels = self._own(model, inputs, *args, **kwargs)
        if logits is not None and self._preprocess:
            pad = partial(self._trainer.accelerator.pad_across_processes, dim=1, pad_index=-100)
            labels = None if labels is None else pad(labels)
            logits = self._preprocess(pad(logits), labels)
        return losses, logits, labels
