"""A job's snapshots and checkpoints. A state counts only once the replicas' digests agree on it."""

import time
from collections.abc import Callable

import msgspec
from torch import Tensor

from paft import events
from paft.checkpoint import tiers
from paft.checkpoint.errors import CheckpointError, DamagedError
from paft.protocol.messages import Branch, Cursor, Found, Keep, State, StateId
from paft.training.errors import JobError
from paft.training.feed import Feed
from paft.training.trainee import Trainee

STORAGE_PATIENCE = 300.0  # seconds for which a rollback or the last save waits for storage
STORAGE_PAUSE = 0.5


class Saving:
    def __init__(
        self,
        make_tiers: Callable[[Callable[[tiers.Notice], None]], tiers.Tiers],
        trainee: Trainee,
        feed: Feed,
        *,
        gradients: bool,
    ) -> None:
        self._tiers, self._trainee, self._feed = make_tiers(self._notice), trainee, feed
        self._keeps_gradients = gradients
        self._gradients: list[Tensor | None] = []
        self._branch: Branch | None = None
        self._prepared = False
        self._staged: tuple[StateId, Keep] | None = None
        self._confirmed: tuple[StateId, Keep] | None = None
        self._uploading = self._stored = -1  # steps
        self.steps = 0
        self.tell: Callable[[events.Saving | events.Note], None] = lambda _: None

    @property
    def uploading(self) -> bool:
        return self._stored < self._uploading

    @property
    def copy_seconds(self) -> float:
        return self._tiers.copy_seconds

    def restore(self, *, rollback: bool) -> Found:
        if not rollback:
            self._tiers.probe()
        restored = self._restore(time.monotonic() + STORAGE_PATIENCE * rollback)
        serial = self._tiers.latest_serial()
        if restored is None:
            return Found("scratch", latest_serial=serial)
        if restored.source == "storage":
            self._stored = restored.step
        if restored.source == "resume_from" and restored.step >= self.steps:
            raise JobError(
                f"resume_from is at step {restored.step}, and step numbers carry on from there, so "
                f"job.steps({self.steps}) has nothing to do; ask for more steps, or take just the "
                "weights from paft.checkpoint.load()"
            )
        # Only rank 0's is stored, and it says nothing of another model or pipeline stage.
        ours = restored.meta.get("model") == self._trainee.fingerprint
        if ours and not self._feed.coordinates.stage:
            self._trainee.freezing.adopt(restored.meta["freezing"])
        branch = Branch(*msgspec.structs.astuple(restored.branch))
        return Found(restored.source, restored.step, self._cursor(restored), branch, serial)

    def adopt(self, state: State, *, leads: bool) -> None:
        if leads and not self._prepared:
            self._prepared = True
            self._tiers.prepare(self._trainee.state)
        if state.branch != self._branch:
            self._branch = state.branch
            self._tiers.begin(tiers.Branch(*msgspec.structs.astuple(state.branch)))
            self._stored = self._stored if self._stored == state.step else -1

    def hold_gradients(self) -> None:
        """The loop may clear ``.grad`` before the step's state is staged."""
        if self._keeps_gradients:
            self._gradients = [parameter.grad for parameter in self._trainee.parameters]

    def stage(self, state: State, keep: Keep) -> None:
        if (state.id, keep) in (self._staged, self._confirmed):
            return
        self.settle(agreed=False)
        parameters = self._trainee.parameters
        cleared = [
            p for p, held in zip(parameters, self._gradients, strict=False) if p.grad is None
        ]
        for parameter, held in zip(parameters, self._gradients, strict=False):
            parameter.grad = held
        meta = {
            "data": self._feed.position(state.cursor),
            "model": self._trainee.fingerprint,
            "freezing": self._trainee.freezing.changes(),
        }
        durable = keep == "storage"
        if self._tiers.stage(state.step, self._trainee.state, durable=durable, meta=meta):
            self._staged = state.id, keep
            self._uploading = state.step if durable else self._uploading
        for parameter in cleared:
            parameter.grad = None

    def wait_copied(self) -> None:
        self._tiers.wait_copied()

    def settle(self, *, agreed: bool) -> None:
        if not self._staged:
            return
        (_, step), _ = self._staged
        if agreed:
            self._tiers.confirm(step)
            self._confirmed = self._staged
        else:
            self._tiers.discard(step)
            self._uploading = -1
        self._staged = None

    def save_last(self, state: State, keep: Keep) -> None:
        """The replicas have agreed on the job's last state: make it durable."""
        if self._stored == state.step and not self._confirmed:
            return  # it was restored from there, and no step has been taken since
        self.stage(state, keep)
        self.settle(agreed=True)
        self._tiers.wait_copied()
        if self._confirmed != (state.id, keep):
            raise CheckpointError(f"the last state, of step {state.step}, could not be staged")
        if keep == "storage":
            self.flush(STORAGE_PATIENCE)

    def flush(self, seconds: float) -> None:
        self._tiers.flush(seconds)

    def close(self) -> None:
        self._tiers.close()

    def _restore(self, deadline: float) -> tiers.Restored | None:
        told = False
        while True:
            try:
                return self._tiers.restore(self._trainee.state)
            except CheckpointError as error:
                if isinstance(error, DamagedError) or time.monotonic() >= deadline:
                    raise
                if not told:
                    self.tell(events.Note(f"the rollback waits for storage: {error}"))
                told = True
                time.sleep(STORAGE_PAUSE)

    def _cursor(self, restored: tiers.Restored) -> Cursor:
        if "data" not in restored.meta:  # from a plain loop, or imported
            return Cursor(restored.step * self._feed.microbatches)
        try:
            return self._feed.cursor(restored.meta["data"])
        except JobError:
            if restored.source != "resume_from":
                raise
        self.tell(events.Note("resume_from was trained on other data: starting a first epoch"))
        return Cursor()

    def _notice(self, notice: tiers.Notice) -> None:
        if notice.kind == "durable":
            self._stored = max(self._stored, notice.step)
        self.tell(events.Saving(*notice))
