"""A job's snapshots and checkpoints. A state counts only once the replicas' digests agree on it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from torch import Tensor

from paft import events
from paft.checkpoint.errors import CheckpointError, StorageError
from paft.checkpoint.job_checkpointer import Branch, JobCheckpointer, Notice, Restored
from paft.protocol.messages import BranchInfo, Found, Keep, State, StateId
from paft.timing import STORAGE_PATIENCE
from paft.training import fingerprints
from paft.training.connection.environment import Environment
from paft.training.data.source import DataSource
from paft.training.recovery.restoring import Restoring
from paft.training.state.train_state import TrainState

STORAGE_PAUSE = 0.5


@dataclass(frozen=True)
class StorageSettings:
    """Those arguments of ``Job`` that say where and how its state is stored."""

    checkpoint_dir: str | None
    resume_from: str | None
    keep: int | None
    keep_every: int | None
    compress: bool
    gradients: bool
    storage_options: Mapping[str, Any] | None

    def described(self) -> dict[str, str]:
        texts = {
            name: str(value) for name, value in vars(self).items() if name != "storage_options"
        }
        urls = ("checkpoint_dir", "resume_from")
        return texts | {
            u: fingerprints.of_url(getattr(self, u), self.storage_options) for u in urls
        }


class Checkpointing:
    def __init__(
        self, settings: StorageSettings, env: Environment, state: TrainState, source: DataSource
    ) -> None:
        options: dict[str, Any] = dict(
            vars(settings), rank=env.rank, size=env.size, memory_dir=env.snapshot_dir
        )
        url = options.pop("checkpoint_dir")
        self._checkpointer = JobCheckpointer(url, notify=self._notice, **options)
        self._state, self._source, self._keeps_gradients = state, source, settings.gradients
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._branch: BranchInfo | None = None
        self._prepared = False
        self._staged: tuple[StateId, Keep] | None = None
        self._confirmed: tuple[StateId, Keep] | None = None
        self._uploading = self._stored = -1  # steps
        self.first = self.steps = 0  # the step of the script's own state, and the last to take
        self.tell: Callable[[events.Saving | events.Note], None] = lambda _: None

    @property
    def uploading(self) -> bool:
        return self._stored < self._uploading

    @property
    def unstaged(self) -> bool:
        return self._checkpointer.unstaged

    @property
    def copy_seconds(self) -> float:
        return self._checkpointer.copy_seconds

    def restore(self, *, rollback: bool) -> Found:
        if not rollback:
            self._checkpointer.probe()
        restoring = Restoring(self._state, self._source, self.steps)
        restored = self._restore(rollback=rollback)
        cursor = restoring.finish(restored, self.first, rollback=rollback)
        serial = self._checkpointer.latest_serial()
        if restored is None:
            return Found("scratch", self.first, cursor, latest_serial=serial)
        if restored.source == "storage":
            self._stored = restored.step
        branch = BranchInfo(*msgspec.structs.astuple(restored.branch))
        return Found(restored.source, restored.step, cursor, branch, serial)

    def adopt(self, state: State, *, leads: bool) -> None:
        if leads and not self._prepared:
            self._prepared = True
            self._checkpointer.prepare(self._state.entries())
        if state.branch != self._branch:
            self._branch = state.branch
            self._checkpointer.begin(Branch(*msgspec.structs.astuple(state.branch)))
            self._stored = self._stored if self._stored == state.step else -1

    def hold_gradients(self) -> None:
        """The loop may clear ``.grad`` before the step's state is staged."""
        if self._keeps_gradients:
            self._gradients = [(p, p.grad) for p in self._state.parameters]

    def stage(self, state: State, keep: Keep, *, stopped: bool = False) -> None:
        if (state.id, keep) in (self._staged, self._confirmed):
            return
        self.settle(agreed=False)
        # The step's body may have resized a parameter.
        gradients = [(p, g) for p, g in self._gradients if g is None or g.shape == p.shape]
        cleared = [parameter for parameter, _ in gradients if parameter.grad is None]
        for parameter, held in gradients:
            parameter.grad = held
        meta = {
            "data": self._source.position(state.cursor),
            "microbatches": self._source.microbatches,
            "model": self._state.fingerprint,
            "contents": self._source.contents,
            "settings": self._state.settings,
            "stopped": stopped and state.step < self.steps and self._source.room(state.cursor) != 0,
        }
        durable = keep == "storage"
        if self._checkpointer.stage(state.step, self._state.entries(), durable=durable, meta=meta):
            self._staged = state.id, keep
            self._uploading = state.step if durable else self._uploading
        for parameter in cleared:
            parameter.grad = None

    def check(self) -> None:
        """Raise if this job's checkpoints can no longer be stored."""
        self._checkpointer.check()

    def wait_copied(self) -> None:
        self._checkpointer.wait_copied()

    def settle(self, *, agreed: bool) -> None:
        if not self._staged:
            return
        (_, step), _ = self._staged
        if agreed:
            self._checkpointer.confirm(step)
            self._confirmed = self._staged
        else:
            self._checkpointer.discard(step)
            self._uploading = -1
        self._staged = None

    def save_last(self, state: State, keep: Keep, *, stopped: bool) -> None:
        """The replicas have agreed on the job's last state: make it durable."""
        if self._stored == state.step and not self._confirmed:
            return  # it was restored from there, and no step has been taken since
        self.stage(state, keep, stopped=stopped)
        self.settle(agreed=True)
        self._checkpointer.wait_copied()
        if self._confirmed != (state.id, keep):
            raise CheckpointError(f"the last state, of step {state.step}, could not be staged")
        if keep == "storage":
            self.flush(STORAGE_PATIENCE)

    def flush(self, seconds: float) -> None:
        self._checkpointer.flush(seconds)

    def close(self) -> None:
        self._checkpointer.close()

    def _restore(self, *, rollback: bool) -> Restored | None:
        deadline, told = time.monotonic() + STORAGE_PATIENCE * rollback, False
        while True:
            try:
                return self._checkpointer.restore(self._state.entries(), rollback=rollback)
            except StorageError as error:
                if time.monotonic() >= deadline:
                    raise
                if not told:
                    self.tell(events.Note(f"the rollback waits for storage: {error}"))
                told = True
                time.sleep(STORAGE_PAUSE)

    def _notice(self, notice: Notice) -> None:
        if notice.kind == "durable":
            self._stored = max(self._stored, notice.step)
        self.tell(events.Saving(*notice))
