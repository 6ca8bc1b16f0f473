"""A member's local work in one step: its gradients, writes, weights and metrics."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from paft.collectives.reduce.reduction import Reduced, ReduceGroup, Reducer
from paft.collectives.sums.interface import Summation
from paft.collectives.transport import cuda
from paft.compat.backward import Scaling
from paft.compat.modules import holds_back_gradients, is_fsdp, share_buffers
from paft.compat.versions import gloo_sums_for_a_mean
from paft.protocol.member import MetricSums
from paft.protocol.plans import TrainPlan
from paft.protocol.settings import JobSettings
from paft.training import metrics, sparse
from paft.training.data.draws import Draws
from paft.training.ddp.outside_gradients import OutsideGradients
from paft.training.ddp.state_gradients import Reducers, StateTensors
from paft.training.errors import JobError
from paft.training.metrics import MicrobatchRecord, MicrobatchRecords
from paft.training.state.train_state import TrainState
from paft.training.state.writes import Run, WriteReport, Writes

_NOTE = msgspec.msgpack.Decoder(tuple[list[MicrobatchRecord], WriteReport, dict[str, bytes]])


class Accumulation:
    def __init__(
        self,
        state: TrainState,
        settings: JobSettings,
        draws: Draws,
        summation: Callable[[int], Summation],
        *,
        ranks: int,
        averages: bool,
    ) -> None:
        """``summation`` takes the number of sites. Without ``averages``, ``.grad`` is the sum."""
        exact = self.exact = settings.exact
        self._state, self._sharded, self.draws = state, ranks > 1, draws
        self._summation, self._sites, self._averages = summation, 1, averages
        # Each batch begins from the step's state, so that any replica can repeat it.
        self._isolated = exact or bool(settings.audit_every)
        self._hooks = ExitStack()
        if exact and ranks > 2 and state.device.type == "cuda":
            cuda.pin_algorithm()
        self._unsynced = False
        self._ddps: list[DistributedDataParallel] = []
        self._fsdps: list[torch.nn.Module] = []
        for module in (part for model in state.inventory.models for part in model.modules()):
            if isinstance(module, DistributedDataParallel):
                self._watch(module)
            elif is_fsdp(module):
                self._fsdps.append(module)
        if self._fsdps and ranks > 1 and state.device.type == "cpu" and gloo_sums_for_a_mean():
            state.warn(
                "with this torch, FSDP2 over gloo sums its ranks' gradients and does not "
                "average them, with or without paft; upgrade torch, or scale the loss"
            )
        self._frozen: list[Tensor] | None = None
        self.state_tensors = StateTensors(state.inventory)
        self.outside = OutsideGradients(state.inventory, self.state_tensors)
        self._reducer = Reducers(self._reducer_of([]), self.state_tensors, self._reducer_of)
        self._committed: list[Tensor] | None = None  # the statistics, while a step is open
        self._first: list[Tensor] = []
        self._runs: list[Run] = []
        self._run: list[int] = []
        self._scaling: Scaling | None = None
        self._tables: set[Tensor] = set()  # whose gradients are sparse
        self.heard: list[MicrobatchRecord] = []  # all the step's, in order, once it is reduced
        self._summed: list[MicrobatchRecord] = []  # those in this member's sum
        self._notes: list[dict[str, bytes]] = []
        self._survey = False
        self.entry: MicrobatchRecord | None = None  # of the batch that is running
        self.records = MicrobatchRecords()
        self.done: set[int] = set()

    @property
    def trains(self) -> bool:
        """A pipeline stage may be frozen as a whole."""
        return len(self._frozen or ()) < len(self._state.parameters)

    @property
    def has_weight(self) -> bool:
        """Of the running batch. One that weighs nothing often has NaN gradients."""
        return bool(self.entry and self.entry.weight != 0)

    def is_alone(self, plan: TrainPlan) -> bool:
        """Whether no other process has a part in the step. Then none needs its numbers, and the
        step commits while the GPU still computes."""
        return plan.size == 1 and not self._sharded

    def notes(self, name: str) -> list[bytes]:
        """What each member sent under that name with the last sum."""
        return [each.get(name, b"") for each in self._notes]

    def survey_next_step(self) -> None:
        """Look for parameters that batches write."""
        self._survey = True

    def begin_step(self, plan: TrainPlan) -> None:
        """Also called in the middle of a step, to forget the work done in it."""
        self.rewind()
        state, sites = self._state, plan.sites.count
        if (frozen := state.freezing.frozen()) is not self._frozen or sites != self._sites:
            self._reducer.close()
            self._sites = sites
            self._reducer, self._frozen = self._make_reducer(set(frozen)), frozen
        self._reducer.begin_step(plan.count)
        for table in self._tables:
            table.grad = None
        if self._survey:
            state.wait_for_readers()
        state.parameter_writes.begin_step(state.rules, survey=self._survey)
        self._committed = state.statistics.copy()
        self.writes = Writes(state, exact=self.exact)
        self.records, self.done, self._runs, self._run = MicrobatchRecords(), set(), [], []

    def begin_batch(self, last_in: ReduceGroup | None) -> None:
        if self._isolated and self.done and self._committed:
            self._state.statistics.load(self._committed)
        if last_in:
            self._reducer.overlap(last_in)
        self._begin_entry()

    def weigh(self, weight: float) -> None:
        entry = self.entry
        assert entry
        if not self._scaling:
            self._reducer.set_weight(weight)
        elif any(p.grad is not None for p in self._state.parameters):
            raise JobError("call step.weight() before backward: the ranks have already averaged")
        else:
            self._scaling.weigh(weight)
        entry.weight = weight

    def end_batch(self, position: int) -> None:
        entry = self.entry
        assert entry
        unweighted = self._scaling and self._scaling.problem
        self.interrupt()
        weight = 1.0 if entry.weight is None or self._sharded else entry.weight
        entry.position = position
        entry.sparse = sparse.take(self._state.parameters, self._tables, weight)
        entry.backward = self._reducer.take(position) or bool(entry.sparse)
        if unweighted and entry.backward:
            raise JobError(f"step.weight() could not weight this batch, {unweighted}")
        unsynced = self._unsynced or any(map(holds_back_gradients, self._fsdps))
        if unsynced or (self._sharded and self.trains and not entry.backward):
            raise JobError(
                "a batch ended before the replica's ranks had reduced its gradient: call "
                "backward in every batch, and drop no_sync or set_requires_gradient_sync(False), "
                "as paft must be able to sum any batches on any replica"
            )
        if any(p.grad is not None for p in self._frozen or ()):
            raise JobError(
                "a parameter that was frozen when the inner loop began has a gradient; set "
                "requires_grad before the inner loop"
            )
        if self.exact and position < min(self.done, default=position + 1):
            self._first = self._state.statistics.copy()
        self.done.add(position)
        self._run.append(position)
        if self._isolated:
            self._end_run()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """For batches that are run only to see what they write. They count for nothing."""
        statistics, records = self._state.statistics, self.records
        if self._committed is not None:
            statistics.load(self._committed)
        kept = [(tensor, tensor.clone()) for tensor in statistics.live()]
        self.records = MicrobatchRecords()
        try:
            yield
        finally:
            self.records = records
            for tensor, value in kept:
                tensor.copy_(value)

    @contextmanager
    def trial_batch(self) -> Iterator[None]:
        self._drop_gradients()
        self._begin_entry()
        try:
            yield
        finally:
            self.interrupt()
            self._reducer.set_weight(1.0)
            self._drop_gradients()

    @contextmanager
    def replay(self) -> Iterator[None]:
        """A batch that begins from the step's state, and is run only to measure its gradient."""
        self._end_run()
        statistics = self._state.statistics.copy()
        with self.trial(), self.trial_batch():
            yield
        self._state.take()
        self._state.statistics.load(statistics)

    def interrupt(self) -> None:
        """No batch is running any more."""
        self.draws.end_batch()
        if self._scaling:
            self._scaling.close()
        self.entry = self._scaling = None

    def reduce(
        self,
        peers: ReduceGroup,
        plan: TrainPlan,
        named: dict[str, bytes],
        meanwhile: AbstractContextManager[None],
    ) -> tuple[Reduced, MetricSums]:
        self._end_run()
        first, sync_group = plan.first, plan.sync_group
        statistics = self._first if self.exact and self.done else self._state.statistics.live()
        own = min(self._runs, default=None) if plan.index == first else None
        writes = self.writes.note(leads=plan.leads, first=own, alone=plan.size == 1)
        note = self.records.entries(read=not self.is_alone(plan)), writes, named
        with meanwhile:
            reduced = self._reducer.reduce(peers, msgspec.msgpack.encode(note), statistics, first)
        notes = list(map(_NOTE.decode, reduced.notes))
        self.writes.gather(peers.group, sync_group, [notes[member][1] for member in sync_group])
        entries = [entry for each, *_ in notes for entry in each]
        self.heard = sorted(entries, key=lambda entry: entry.position)
        self._notes = [each[2] for each in notes]
        sums, self._summed = metrics.add_up(entries), self.heard
        if len(sync_group) < plan.size:  # the metrics are the job's, and the gradient this group's
            ours = (entry for member in sync_group for entry in notes[member][0])
            self._summed = sorted(ours, key=lambda entry: entry.position)
            sums = msgspec.structs.replace(sums, weight=metrics.add_up(self._summed).weight)
        if sums.weight and self.trains and not any(entry.backward for entry in entries):
            raise JobError(
                "no batch of this step gave a gradient: call loss.backward() inside the inner "
                "loop, and do not call zero_grad() after it there"
            )
        return reduced, sums

    def commit(self, reduced: Reduced, weight: float) -> None:
        divisor = weight if weight and self._averages else 1.0
        reduced.apply(divisor)
        if taken := [entry.sparse for entry in self._summed if entry.sparse]:
            sparse.apply(self._state.inventory, taken, divisor)
        self._state.statistics.load(reduced.extras)
        self.writes.commit()
        self._state.parameter_writes.end_step()
        for ddp in self._ddps:  # or an evaluation would, on those replicas alone that get a batch
            share_buffers(ddp)
        self._committed, self._survey = None, False

    def rewind(self) -> None:
        """Undo what an uncommitted step has written."""
        committed, self._committed = self._committed, None
        if committed is not None:
            self._state.statistics.load(committed)
            self._state.take()
            self._state.parameter_writes.end_step()

    def close(self) -> None:
        self.interrupt()
        self._reducer.close()
        self._hooks.close()

    def _begin_entry(self) -> None:
        self.entry = self.records.begin()
        self._scaling = Scaling() if self._sharded else None

    def _end_run(self) -> None:
        if self._run:
            self._runs.append(tuple(self._run))
            self.writes.collect(self._runs[-1])
            self._run = []

    def _drop_gradients(self) -> None:
        for parameter in *self._state.parameters, *self.state_tensors:
            parameter.grad = None

    def _make_reducer(self, frozen: set[Tensor]) -> Reducers:
        self._tables = sparse.declared(self._state.inventory) - frozen
        left_out = frozen | self._tables
        summed = [parameter for parameter in self._state.parameters if parameter not in left_out]
        # Only a parameter that requires a gradient takes a hook.
        paused = [p.requires_grad_() for p in summed if not p.requires_grad]
        reducer = self._reducer_of(summed)
        for parameter in paused:
            parameter.requires_grad_(False)
        return Reducers(reducer, self.state_tensors, self._reducer_of)

    def _reducer_of(self, summed: Sequence[Tensor]) -> Reducer:
        summation = self._summation(self._sites)
        return Reducer(summed, exact=self.exact, sharded=self._sharded, summation=summation)

    def _watch(self, ddp: DistributedDataParallel) -> None:
        if self.exact and ddp.process_group.size() > 2 and not ddp.find_unused_parameters:
            raise ValueError(
                "DistributedDataParallel rearranges its buckets after its first pass, so on three "
                "or more ranks a restarted replica would round differently; with exact=True, "
                "give it find_unused_parameters=True, which keeps them as they are"
            )

        def note_sync(*_: Any) -> None:
            # Schedules run every forward pass under `no_sync`, and yet reduce in the last backward.
            if torch.is_grad_enabled():
                self._unsynced = not ddp.require_backward_grad_sync and not in_pipeline()

        self._ddps.append(ddp)
        self._hooks.callback(ddp.register_forward_pre_hook(note_sync).remove)


def in_pipeline() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.distributed.pipelining") for name in modules)
