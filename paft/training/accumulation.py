"""A member's local work in one step: its gradients, buffers, weights and metrics."""

import traceback
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from paft.collectives.reduction import Reduced, Reducer, Round
from paft.training.errors import JobError
from paft.training.tally import Entry, Notes
from paft.training.trainee import Trainee
from paft.training.weighting import Scaling


class Accumulation:
    def __init__(self, trainee: Trainee, *, exact: bool, ranks: int) -> None:
        self._trainee, self._exact, self._sharded = trainee, exact, ranks > 1
        self._hooks = ExitStack()
        self._unsynced = False
        for module in (part for model in trainee.models for part in model.modules()):
            if isinstance(module, DistributedDataParallel):
                self._watch(module)
        summed, self._frozen = trainee.freezing.split()
        self._reducer = self._make_reducer(summed)
        self._committed: list[Tensor] | None = None
        self._first: list[Tensor] = []
        self._scaling: Scaling | None = None
        self.entry: Entry | None = None  # of the batch that is running
        self.notes = Notes()
        self.done: set[int] = set()

    @property
    def trains(self) -> bool:
        """A pipeline stage may be frozen as a whole."""
        return len(self._frozen) < len(self._trainee.parameters)

    def begin_step(self, count: int) -> None:
        """Also called in the middle of a step, to forget the work done in it."""
        self.rewind()
        summed, frozen = self._trainee.freezing.split()
        if len(frozen) != len(self._frozen):
            self._reducer.close()
            self._reducer, self._frozen = self._make_reducer(summed), frozen
        self._reducer.begin_step(count)
        self._committed = self._trainee.buffers.copy()
        self.notes, self.done = Notes(), set()

    def begin_batch(self, last_in: Round | None) -> None:
        if self._exact and self.done and self._committed:
            self._trainee.buffers.load(self._committed)
        if last_in:
            self._reducer.overlap(last_in)
        self.entry = self.notes.begin()

    def weigh(self, weight: float) -> None:
        entry = self.entry
        assert entry
        if not self._sharded:
            self._reducer.set_weight(weight)
        elif any(p.grad is not None for p in self._trainee.parameters):
            raise JobError("call step.weight() before backward: the ranks have already averaged")
        else:
            self._scaling = self._scaling or Scaling()
            self._scaling.weight = weight
        entry.weight = weight

    def end_batch(self, position: int) -> None:
        entry = self.entry
        assert entry
        bypassed = self._scaling is not None and not self._scaling.reached
        self.interrupt()
        entry.backward = self._reducer.take(position)
        if bypassed and entry.backward:
            raise JobError(
                "step.weight() could not weight this batch, whose gradient did not come from "
                "loss.backward(); use that, or a pipeline schedule that does not split the "
                "backward pass, such as 1F1B"
            )
        if self._unsynced or (self._sharded and self.trains and not entry.backward):
            raise JobError(
                "a batch ended without a gradient that the replica's ranks had reduced: call "
                "backward in every batch, and drop no_sync or set_requires_gradient_sync(False), "
                "as paft must be able to sum any batches on any replica"
            )
        if any(p.grad is not None for p in self._frozen):
            raise JobError(
                "a parameter that was frozen when the inner loop began has a gradient; set "
                "requires_grad before the inner loop"
            )
        if self._exact and position == 0:
            self._first = self._trainee.buffers.copy()
        self.done.add(position)

    def interrupt(self) -> None:
        """No batch is running any more."""
        if self._scaling:
            self._scaling.close()
        self.entry = self._scaling = None

    def reduce(self, round_: Round, first: int) -> Reduced:
        buffers = self._first if self._exact and 0 in self.done else self._trainee.buffers.live()
        return self._reducer.reduce(round_, self.notes.encode(), buffers, first)

    def commit(self, reduced: Reduced, weight: float) -> None:
        reduced.apply(weight or 1.0)
        self._trainee.buffers.load(reduced.extras)
        self._committed = None

    def rewind(self) -> None:
        """Undo what an uncommitted step wrote into buffers."""
        if self._committed is not None:
            self._trainee.buffers.load(self._committed)
        self._committed = None

    def close(self) -> None:
        self.interrupt()
        self._reducer.close()
        self._hooks.close()

    def _make_reducer(self, summed: list[Tensor]) -> Reducer:
        # Only a parameter that requires a gradient takes a hook.
        paused = [p.requires_grad_() for p in summed if not p.requires_grad]
        reducer = Reducer(summed, exact=self._exact, sharded=self._sharded)
        for parameter in paused:
            parameter.requires_grad_(False)
        return reducer

    def _watch(self, ddp: DistributedDataParallel) -> None:
        if self._exact and ddp.process_group.size() > 2 and not ddp.find_unused_parameters:
            raise ValueError(
                "DistributedDataParallel rearranges its buckets after its first pass, so on three "
                "or more ranks a restarted replica would round differently; with exact=True, "
                "give it find_unused_parameters=True, which keeps them as they are"
            )

        def note_sync(*_: Any) -> None:
            if torch.is_grad_enabled():
                self._unsynced = not ddp.require_backward_grad_sync and not _in_pipeline()

        self._hooks.callback(ddp.register_forward_pre_hook(note_sync).remove)


def _in_pipeline() -> bool:
    """Schedules run every forward pass under ``no_sync``, and yet reduce in the last backward."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.distributed.pipelining") for name in modules)
