"""A ``Trainer``'s evaluations, whose batches the replicas share.

Every replica goes through the library's own loop, so the metrics are the library's. Only the loop's
``prediction_step`` is replaced: it hands out what some replica has computed for that batch.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length

from paft.checkpoint.internal import CheckpointError, image
from paft.integrations.driver import Driver
from paft.integrations.patches import beneath_overrides, replaced, wrapped
from paft.integrations.transformers.progress import TrainerProgress
from paft.training.data.generators import Generators


class Evaluation:
    def __init__(
        self, trainer: Any, driver: Driver, resources: ExitStack, processes: int, *, shares: bool
    ) -> None:
        self._trainer, self._driver = trainer, driver
        self._window = max(32, 4 * processes)  # batches that are loaded, and then shared
        self.by_all = False  # a callback may evaluate on the leader alone
        enter = resources.enter_context
        enter(wrapped(trainer, _evaluate=self._evaluate))
        if driver.weights_differ:
            enter(wrapped(trainer, evaluation_loop=self._take_leaders_figures))
        elif shares:  # a subclass's loop may edit its batches, or give the library's other ones
            enter(beneath_overrides(transformers.Trainer, "evaluation_loop", self._share))

    def _evaluate(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def call_event(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with replaced(self, by_all=False):
                return call(*args, **kwargs)

        trainer = self._trainer
        Generators(trainer.data_collator, trainer.eval_dataset).seed(trainer.args.seed)
        with (
            self._driver.allow(trainer.args.ddp_timeout),
            replaced(self, by_all=True),
            wrapped(trainer.callback_handler, call_event=call_event),
        ):
            return own(*args, **kwargs)

    def _take_leaders_figures(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = own(*args, **kwargs)
        if not (self.by_all and self._driver.committed):
            return output
        return output._replace(metrics=self._driver.once(lambda: output.metrics) or output.metrics)

    def _share(self, own: Any, trainer: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not (trainer is self._trainer and self._can_share(dataloader)):
            return own(trainer, dataloader, *args, **kwargs)
        length = len(dataloader) if has_length(dataloader) else None
        name = f"evaluation {kwargs.get('metric_key_prefix')} {length}"
        with ExitStack() as patch:
            shared = _Shared(trainer, self._driver, patch, dataloader, self._window, name)
            return own(trainer, shared, *args, **kwargs)

    def _can_share(self, loader: Any) -> bool:
        loop = self._driver.loop
        return bool(
            loop
            and loop.committed
            and self.by_all
            and (loop.plan.size > 1 or loop.work.exact)  # which needs each batch's own seed
            and isinstance(loader, DataLoader)  # to read ahead in another may change its batches
            and not self._trainer.args.batch_eval_metrics  # for outputs too large to keep
        )


class _Shared:
    """Stands for the loader in one pass, and loads several batches before it yields the first.

    If a batch changes the job's state, such as a list that a subclass keeps, or gives what cannot
    be sent, every replica computes the rest itself.
    """

    def __init__(
        self, trainer: Any, driver: Driver, patch: ExitStack, loader: Any, window: int, name: str
    ) -> None:
        assert driver.runtime
        self._trainer, self._driver, self._progress = trainer, driver, TrainerProgress(trainer)
        self._patch, self._loader, self._window, self._name = patch, loader, window, name
        self._setup = driver.runtime.setup
        self._waiting: deque[tuple[Any, bool]] = deque()  # the first is the one that was yielded
        self._outputs: deque[Any] = deque()  # of those batches
        self._shares = self._computes = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._trainer.callback_handler.eval_dataloader = self._loader  # callbacks may read it too
        for batch in self._loader:
            self._waiting.append((batch, last := getattr(self._loader, "end_of_dataloader", False)))
            if last or len(self._waiting) == self._window:
                yield from self._drain()
        yield from self._drain()

    def _drain(self) -> Iterator[Any]:
        """Only the loop's own call for a batch is replaced, and none that the script makes."""
        while self._waiting:
            self._patch.enter_context(wrapped(self._trainer, prediction_step=self._step))
            yield self._turn_to(0)
            self._patch.close()
            self._waiting.popleft()

    def _turn_to(self, index: int) -> Any:
        """Accelerate asks its loader whether a batch is the last, whose padding it then drops."""
        batch, self._loader.end_of_dataloader = self._waiting[index]
        return batch

    def _step(self, own: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def predict(batch: Any) -> Any:
            return self._reduced(*own(model, batch, *args, **kwargs))

        self._patch.close()
        if self._shares and not self._outputs:
            items = range(len(self._waiting))
            self._outputs.extend(self._driver.map(partial(self._item, predict), items, self._name))
            self._shares = all(self._outputs)
            self._turn_to(0)
        if self._shares:
            sent = self._outputs.popleft()[self._setup.ranks.rank]
            outputs, added = image.from_bytes(sent.numpy().tobytes())
            self._progress.add(added, "eval")
        else:
            outputs = predict(inputs)
        self._patch.enter_context(replaced(self._trainer, preprocess_logits_for_metrics=None))
        return outputs

    def _item(self, predict: Callable[[Any], Any], index: int) -> list[torch.Tensor]:
        """What each rank has computed, or nothing if that cannot stand in for computing it."""
        if not self._computes:
            return []
        with self._progress.additions("eval") as added:
            outputs = predict(copy.copy(self._turn_to(index)))
        data = b""
        if not self._setup.state.tracker.take():
            with suppress(CheckpointError):
                data = image.to_bytes((outputs, added))
        ranks = self._setup.ranks.gather(data, bytes)
        self._computes = all(ranks)
        sent = (torch.frombuffer(bytearray(each), dtype=torch.uint8) for each in ranks)
        return list(sent) if self._computes else []

    def _reduced(self, losses: Any, logits: Any, labels: Any) -> Any:
        """Logits are often large, so they are reduced before they are sent, and not by the loop."""
        if logits is not None and (preprocess := self._trainer.preprocess_logits_for_metrics):
            pad = partial(self._trainer.accelerator.pad_across_processes, dim=1, pad_index=-100)
            labels = None if labels is None else pad(labels)
            logits = preprocess(pad(logits), labels)
        return losses, logits, labels
