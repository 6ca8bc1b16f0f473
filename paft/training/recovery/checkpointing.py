"""A job's snapshots and checkpoints. A state is stored once the replicas agree on it."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import astuple, replace
from torch import Tensor

from paft import events
from paft.checkpoint.internal import (
    Branch,
    CheckpointError,
    Elsewhere,
    JobCheckpointer,
    Notice,
    Restored,
    StorageError,
    Writers,
)
from paft.protocol.history import BranchInfo, Keep, Rollback, State, StateId
from paft.protocol.plans import GroupPlan, RestorePlan
from paft.protocol.rules import cadence
from paft.protocol.votes import Found
from paft.timing import STORAGE_PATIENCE, UPLOAD_PATIENCE
from paft.training.features.points import Feature
from paft.training.recovery import holds
from paft.training.recovery.pledges import Pledges
from paft.training.recovery.restoring import Restoring
from paft.training.recovery.run_folder import Rescue
from paft.training.setup import Setup

T = TypeVar("T")

STORAGE_PAUSE = 0.5


class Checkpointing:
    """Says which state goes where, and with what. Its ``checkpointer`` copies and writes."""

    def __init__(
        self,
        setup: Setup,
        steps: range,
        restoring: Restoring,
        features: Sequence[Feature],
        tell: Callable[[events.Saving | events.Note], None],
    ) -> None:
        self._setup, self._options, self._job = setup, setup.options, setup.settings
        self._env, self._state, self._source = setup.env, setup.state, setup.source
        self._steps, self._restoring, self._features, self._tell = steps, restoring, features, tell
        self._rescue = Rescue(setup.env, setup.ranks)
        self._url, self._folder = setup.options.checkpoint_dir, ""  # and its sync group's in that
        self.checkpointer = self._open()
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._branch: BranchInfo | None = None
        self._rollbacks: tuple[Rollback, ...] = ()  # that the restored state knew of
        self._prepared: set[int] = set()  # steps
        self._helps = False
        self._staged: tuple[GroupPlan, Keep] | None = None
        self._confirmed: tuple[StateId, Keep] | None = None
        self._uploading = self._stored = -1  # steps

    @property
    def uploading(self) -> bool:
        return self._stored < self._uploading

    @property
    def stored(self) -> int | None:
        return self._stored if self._stored >= 0 else None

    @property
    def has_folder(self) -> bool:
        return bool(self._job.checkpoint_every)

    def restore(self, plan: RestorePlan) -> Found:
        restoring, launches = self._restoring, not plan.rollback
        if launches:
            restoring.begin()
        self._enter(self._url or self._rescue.find(), plan.sites.folder)
        if launches:
            self.checkpointer.probe()
        pledges = self._pledges() if launches else None  # later the coordinator knows them
        owed = tuple(pledges.read(self.can_restart, self._state.warn)) if pledges else ()
        restored = self._restore(plan, owed)
        own = restored if restored and restored.source != "resume_from" else None
        if owed := tuple(each for each in owed if each.serial > (own.branch.serial if own else 0)):
            step = min(each.step for each in owed)
            self._state.warn(f"the last launch was to roll back, so no step after {step} counts")
        serial = self.checkpointer.latest_serial()
        if launches and not (serial or self._folder):  # another sync group may have come late
            restoring.receipt.require_none()
        self._uploading = self._stored = -1
        self._confirmed, self._gradients = None, []
        if self._branch and restoring.needs_fresh_process(restored):
            return Found("nothing", latest_serial=serial)
        if own:
            self._stored = own.step if own.source == "storage" else -1
            self._rollbacks = holds.restored(own.meta, self._job.microbatches)
        found = Found("scratch", self._steps.start, latest_serial=serial, rollbacks=owed)
        if restored:
            branch, known = BranchInfo(*astuple(restored.branch)), self._rollbacks + owed
            found = Found(restored.source, restored.step, found.cursor, branch, serial, known)
        for feature in self._features:
            found = feature.after_restore(plan, found, own.meta if own else {})
        self._source.seed.settle(restored, self._setup.ranks, self._env.replicas)
        cursor = restoring.finish(restored, rollback=plan.rollback)
        if launches:
            self._source.seed.check(self._state.warn)
        return replace(found, cursor=cursor)

    def pledge(self, owed: tuple[Rollback, ...]) -> None:
        if pledges := self._pledges():
            self._patiently(lambda: pledges.write(owed), STORAGE_PATIENCE)

    def kept(self, state: State) -> tuple[int, ...]:
        """Once this replica's uploads, and the pruning that follows them, have ended."""
        self.finish_upload()
        allows, made = holds.allowed(state.rollbacks, None), not self._folder
        steps = self._patiently(
            lambda: self.checkpointer.kept(allows, rollback=made), STORAGE_PATIENCE
        )
        return tuple(steps)

    def can_restart(self, step: int, kept: tuple[int, ...]) -> bool:
        """Whether the script's own first state counts as kept."""
        every, keep = self._job.checkpoint_every, self._options.keep
        if not (self._env.spec and every and keep) or self._options.keep_every:
            return bool(self._env.spec)
        oldest = ((step - 1) // every - keep + 1) * every  # that a run without faults would have
        # It also stands in for the first checkpoints, if those were lost with their writers.
        stands_in = min(kept, default=step) > oldest and step - self._steps.start < 4 * every * keep
        return oldest <= self._steps.start or stands_in

    def changed(self) -> None:
        """A merge has changed the state, though not its step."""
        self._stored = self._uploading = -1

    def adopt(self, plan: GroupPlan) -> None:
        """Follow the plan's folder, writers and branch."""
        self._enter(self._url, plan.sites.folder)
        state, writers = plan.state, Writers(plan.writers, plan.life)
        self.checkpointer.share(writers)
        self._helps = writers.helps
        if plan.leads or plan.keep or plan.life in plan.writers:
            self._prepare(state.step)
        if state.branch != self._branch:
            self._branch = state.branch
            self.checkpointer.begin(Branch(*astuple(state.branch)))
            same = self._stored == state.step and state.rollbacks == self._rollbacks
            self._stored = self._stored if same else -1

    def hold_gradients(self) -> None:
        """The loop may clear ``.grad`` before the step's state is staged."""
        if self._options.gradients:
            self._gradients = [(p, p.grad) for p in self._state.parameters]

    def stage(
        self, plan: GroupPlan, keep: Keep, *, stopped: bool = False, last: bool = True
    ) -> None:
        """Before the ``last`` state, a snapshot that no setting asks for yields to uploads."""
        state, pending = plan.state, self._staged and (self._staged[0].state.id, self._staged[1])
        if (state.id, keep) in (pending, self._confirmed):
            return
        self.settle(agreed=False)
        # The step's body may have resized a parameter.
        gradients = [(p, g) for p, g in self._gradients if g is None or g.shape == p.shape]
        cleared = [parameter for parameter, _ in gradients if parameter.grad is None]
        for parameter, gradient in gradients:
            parameter.grad = gradient
        has_data = stopped and self._source.room(state.start) != 0
        meta: dict[str, Any] = {
            **self._restoring.meta,
            "data": self._source.position(state.cursor),
            "microbatches": self._source.microbatches,
            "model": self._state.fingerprint,
            "contents": self._source.contents,
            "settings": self._state.settings,
            "stopped": state.step < self._steps.stop and has_data,
        }
        job, durable, entries = self._job, keep == "storage", self._state.entries()
        if state.rollbacks:
            meta["rollbacks"] = holds.stored(state.rollbacks, job.microbatches)
        held = holds.held_by_all(plan.sites, job)
        needed = holds.holds_at(state.step, job, None if stopped else self._options.keep, held)
        optional = not (last or durable or cadence.is_snapshot_due(job, state.step))
        with self._source.seed.noted(meta):
            staged = self.checkpointer.stage(
                state.step, entries, durable=durable, meta=meta, holds=needed, optional=optional
            )
        if staged:
            self._staged = plan, keep
            self._uploading = state.step if durable else self._uploading
        for parameter in cleared:
            parameter.grad = None

    def settle(self, *, agreed: bool) -> None:
        """The staged state counts from now on, or is dropped."""
        if not self._staged:
            return
        (plan, keep), self._staged = self._staged, None
        if agreed:
            meta = {k: v for each in self._features for k, v in each.kept_with(plan).items()}
            self.checkpointer.confirm(plan.state.step, meta)
            self._confirmed = plan.state.id, keep
        else:
            self.checkpointer.discard(plan.state.step)
            self._uploading = -1

    def save_last(self, plan: GroupPlan, keep: Keep, *, stopped: bool) -> None:
        """The replicas have agreed on the job's last state: make it durable."""
        state = plan.state
        if self._stored == state.step and not self._confirmed:
            return  # it was restored from there, and no step has been taken since
        self.stage(plan, keep, stopped=stopped)
        self.settle(agreed=True)
        self.checkpointer.wait_published()
        if self._confirmed != (state.id, keep) and not self._helps:
            raise CheckpointError(f"the last state, of step {state.step}, could not be staged")
        if keep == "storage":
            self.checkpointer.flush(STORAGE_PATIENCE)

    def rescue(self, plan: GroupPlan) -> str:
        """Store the state of a job with no ``checkpoint_dir`` that ends early, and say how to go
        on. A failure here must not hide why the job ends."""
        if plan.state.step <= self._steps.start:
            return ""
        self.settle(agreed=False)
        folder = self._url or self._rescue.choose()
        try:
            self._enter(folder, plan.sites.folder)
            self.checkpointer.probe()
            self.checkpointer.begin(Branch(*astuple(plan.state.branch)))
            self.save_last(plan, "storage", stopped=False)
            advice = self._rescue.advice(plan.state.step, folder)
        except CheckpointError as error:
            advice = f"the job has no checkpoint_dir, and {folder} failed: {error}"
        if self._env.rank == 0 and not (self._env.spec and plan.generation):
            logging.getLogger("paft").warning("%s", advice)  # no launcher will say it
        return advice

    def finish_upload(self) -> None:
        """Give what is on its way to storage some time to arrive."""
        with suppress(CheckpointError):
            self.checkpointer.flush(UPLOAD_PATIENCE)

    def close(self) -> None:
        self.checkpointer.close()

    def _prepare(self, step: int) -> None:
        """Start the writer. Make buffers a step later, when the optimizer has its moments."""
        if step in self._prepared or len(self._prepared) == 2:
            return
        saves: int | None = 0
        if self._prepared and self._job.snapshot_every != 0:
            saves = None
        elif self._prepared and (every := self._job.checkpoint_every):
            saves = -(-self._steps.stop // every) - (step - 1) // every
        self._prepared.add(step)
        self.checkpointer.prepare(self._state.entries(), saves=saves)

    def _open(self) -> JobCheckpointer:
        env, options = self._env, self._options.storage
        url, memory = options.pop("checkpoint_dir") or self._url, env.snapshot_dir
        if self._folder:
            url = url and f"{url.rstrip('/')}/{self._folder}"
            memory = memory and memory / self._folder
        where: dict[str, Any] = {"rank": env.rank, "size": env.size, "memory_dir": memory}
        life = env.spec.life if env.spec else 0
        return JobCheckpointer(url, notify=self._notice, life=life, **where, **options)

    def _enter(self, url: str | None, folder: str) -> None:
        if (url, folder) != (self._url, self._folder):
            self.checkpointer.close()
            self._url, self._folder, self._confirmed = url, folder, None
            self.checkpointer = self._open()

    def _pledges(self) -> Pledges | None:
        url, options = self._options.checkpoint_dir, self._options.storage_options
        return Pledges(url, options, self._job) if url else None

    def _restore(self, plan: RestorePlan, owed: tuple[Rollback, ...]) -> Restored | None:
        entries, allows = self._state.entries, holds.allowed(plan.rollbacks + owed, plan.limit)
        # A sync group whose first replica came after the launch has not made its folder.
        made, fork = plan.rollback and not self._folder, self._restoring.for_new_run
        env, memory = self._env, None if self._folder else self._env.memory_dir
        elsewhere = Elsewhere(memory, env.job, env.rank) if memory else None
        return self._patiently(
            lambda: self.checkpointer.restore(
                entries(), rollback=made, allows=allows, for_new_run=fork, elsewhere=elsewhere
            ),
            STORAGE_PATIENCE if plan.rollback else 0.0,
        )

    def _patiently(self, action: Callable[[], T], seconds: float) -> T:
        deadline, told = time.monotonic() + seconds, False
        while True:
            try:
                return action()
            except StorageError as error:
                if time.monotonic() >= deadline:
                    raise
                if not told:
                    self._tell(events.Note(f"the rollback waits for storage: {error}"))
                told = True
                time.sleep(STORAGE_PAUSE)

    def _notice(self, notice: Notice) -> None:
        kind = notice.kind
        if kind in ("durable", "seen"):
            self._stored = max(self._stored, notice.step)
        if kind == "durable" and self._branch and not self._folder:
            self._restoring.stored(notice.step, self._branch.serial, self._branch.name)
        if kind != "seen":
            self._tell(events.Saving(kind, notice.step, notice.text, notice.seconds, notice.nbytes))
