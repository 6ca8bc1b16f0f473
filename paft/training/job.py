"""The job, as the training script sees it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any, Literal, Self, SupportsIndex

import msgspec
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paft.checkpoint.errors import CheckpointError
from paft.checkpoint.group import ReplicaRanks
from paft.checkpoint.store.format import MAX_STEP
from paft.checkpoint.tiers import Tiers
from paft.compat import data_access
from paft.protocol.member import RankReport
from paft.protocol.messages import JobSettings
from paft.training import fingerprints
from paft.training.accumulation import Accumulation
from paft.training.arguments import whole
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.connection.environment import Environment
from paft.training.connection.launcher import LauncherClient
from paft.training.data import coordinates, seeding
from paft.training.data.batches import Batches
from paft.training.data.source import Feed, SampleFeed
from paft.training.errors import Ended, JobError
from paft.training.leaving import Bodies, Watched
from paft.training.participant import Participant
from paft.training.recovery.saving import Saving
from paft.training.state import settings
from paft.training.state.train_state import TrainState
from paft.training.step import Step

UPLOAD_PATIENCE = 60.0  # seconds that a failing script without a launcher gives its last upload


class Job:
    """Trains a model on however many replicas there are, through their failures.

    Args:
        model: A module, or a dict of several by name.
        optimizer: An optimizer, or a dict of several by name.
        data: ``Batches``, or the number of microbatches a step, whose indices are then yielded.
        state: Whatever else must survive, by name: objects with ``state_dict`` and
            ``load_state_dict``, or dicts. Change it only after the inner loop, on every replica.
        checkpoint_dir: A folder or fsspec URL. The job resumes from the newest checkpoint there.
        checkpoint_every: Steps between checkpoints. The last step is always stored.
        exact: Make the result bit-identical for any number of replicas and any faults.
        on_failure: Whether survivors take over a lost replica's microbatches, or the step shrinks
            and leaves them to the next.
        seed: For the random numbers of training. By default that of ``Batches``, or else 0.
        snapshot_every: Steps between snapshots in host memory; 0 for none. By default as often as
            1% of the time allows.
        verify_every: Steps between comparisons of the replicas' states, beyond those before each
            snapshot and checkpoint; 0 for none.
        resume_from: Another run's checkpoints, to start from while this run has none.
        keep: How many of the newest checkpoints to keep; None for all.
        keep_every: Also keep those whose step is a multiple of this.
        compress: Whether to compress checkpoints. Turn it off for very fast disks.
        gradients: Whether checkpoints hold the step's gradients too.
        storage_options: For the fsspec filesystem.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Mapping[str, Optimizer],
        data: Batches | int,
        *,
        state: Mapping[str, object] | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int = 100,
        exact: bool = False,
        on_failure: Literal["redistribute", "shrink"] = "redistribute",
        seed: int | None = None,
        snapshot_every: int | None = None,
        verify_every: int = 100,
        resume_from: str | os.PathLike[str] | None = None,
        keep: int | None = 3,
        keep_every: int | None = None,
        compress: bool = True,
        gradients: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if on_failure not in ("redistribute", "shrink"):
            raise ValueError(f"on_failure is 'redistribute' or 'shrink', not {on_failure!r}")
        if exact and on_failure == "shrink":
            raise ValueError(
                "exact=True cannot go with on_failure='shrink', under which a fault changes the "
                "samples of a step; leave one of them out"
            )
        self._state = TrainState(model, optimizer, state or {})
        site = self._site = Environment(self._state.device)
        self._feed = _make_feed(data, seed, self._state, site)
        every = whole("checkpoint_every", checkpoint_every)
        snapshots = None if snapshot_every is None else whole("snapshot_every", snapshot_every, 0)
        keep = None if keep is None else whole("keep", keep)
        keep_every = None if keep_every is None else whole("keep_every", keep_every)
        self._settings = JobSettings(
            steps=0,
            microbatches=self._feed.microbatches,
            exact=bool(exact),
            shrink=on_failure == "shrink",
            checkpoint_every=0 if checkpoint_dir is None else every,
            snapshot_every=snapshots if site.memory_dir else 0,
            verify_every=whole("verify_every", verify_every, 0),
        )
        self._storing = {
            "checkpoint_dir": fingerprints.of_url(checkpoint_dir, storage_options),
            "resume_from": fingerprints.of_url(resume_from, storage_options),
            "keep": str(keep),
            "keep_every": str(keep_every),
            "compress": str(bool(compress)),
            "gradients": str(bool(gradients)),
        }
        self._saving = Saving(
            lambda notify: Tiers(
                None if checkpoint_dir is None else os.fspath(checkpoint_dir),
                memory_dir=site.memory_dir,
                rank=site.rank,
                size=site.size,
                keep=keep,
                keep_every=keep_every,
                storage_options=storage_options,
                compress=compress,
                gradients=gradients,
                resume_from=None if resume_from is None else os.fspath(resume_from),
                notify=notify,
            ),
            self._state,
            self._feed,
            gradients=gradients,
        )
        self._work = Accumulation(self._state, exact=exact, ranks=site.size)
        self._leads = site.first_leader
        self._resources: ExitStack | None = None
        self._participant: Participant | None = None
        self._step: Step | None = None  # the one that the script is in, or has broken out of
        self._left: Literal["whole", "torn"] | None = None
        self._finished = False
        self._bodies = Bodies(self._state)

    @property
    def is_leader(self) -> bool:
        """True on one rank of the job. It can change at a commit."""
        return self._leads and self._site.rank == 0

    @property
    def is_lead_replica(self) -> bool:
        """True on every rank of the leader's replica."""
        return self._leads

    def steps(self, n: int) -> Iterator[Step]:
        """Yield those of the steps 1 to ``n`` that are still to do."""
        if self._resources is None:
            raise JobError("use the job as a context manager: `with paft.Job(...) as job:`")
        if self._participant:
            raise JobError("job.steps() can be called once; give it the steps of all epochs")
        steps = min(whole("the number of steps", n, 0), MAX_STEP)  # more is as good as endless
        participant = self._join(steps, self._resources)
        return Watched(self._steps(participant), self._leave)

    def stop(self) -> None:
        """End the whole job after this step. Other ranks may take one more."""
        if not self._participant:
            raise JobError("call job.stop() inside the loop over job.steps()")
        self._participant.stopping = True

    @contextmanager
    def allow(self, seconds: float) -> Iterator[None]:
        """Let the code in the block, such as an evaluation, take this long without being hung."""
        if not seconds > 0:
            raise ValueError(f"job.allow() takes a positive number of seconds, not {seconds!r}")
        with ExitStack() as stack:
            if self._participant and not self._finished:
                membership = self._participant.membership
                stack.callback(membership.allow, membership.allow(float(seconds)))
            yield

    def __enter__(self) -> Self:
        if self._resources is not None:
            raise JobError("a job can be entered once; make a new one")
        resources = self._resources = ExitStack()
        resources.callback(lambda: self._site.close(finished=self._finished))
        resources.callback(self._feed.close)
        resources.callback(self._work.close)
        resources.callback(self._saving.close)
        for optimizer in self._state.inventory.optimizers:
            resources.callback(optimizer.register_step_pre_hook(self._before_update).remove)
            resources.callback(optimizer.register_step_post_hook(self._bodies.updated).remove)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self._resources
        with self._resources:
            try:
                if error is None and self._participant and not self._finished:
                    self._close_after_break(self._participant)
                elif isinstance(error, Exception) and not self._site.ticket:
                    self._finish_upload()
            except Ended as ended:
                error = ended
            finally:
                self._step = None
            if isinstance(error, Ended):
                self._leads, self._finished = False, True
                if self._site.ticket:
                    raise SystemExit(error.exit_code) from None  # the launcher says why, once
                assert self._participant
                raise self._participant.failure or JobError(str(error)) from None

    def _join(self, steps: int, resources: ExitStack) -> Participant:
        site, state = self._site, self._state
        state.start()
        resources.enter_context(data_access.listening(state.before_access))
        resources.callback(register_optimizer_step_pre_hook(state.before_any_update).remove)
        self._channel = LauncherClient(site.ticket, state.parameters)
        resources.callback(self._channel.close)
        self._channel.mark(0)
        own = msgspec.structs.replace(self._settings, steps=steps, described=self._describe())
        report = RankReport(site.rank, site.host, own, state.fingerprint)
        membership = CoordinatorClient(site.connect(), report, state.device, site.broadcast)
        resources.callback(membership.close)
        self._saving.tell, self._saving.steps = membership.tell, steps
        ranks = ReplicaRanks(site.rank, site.size)
        self._participant = Participant(
            membership,
            self._channel,
            state,
            self._saving,
            ranks,
            self._lead,
            exact=own.exact,
            launched=site.ticket is not None,
        )
        return self._participant

    def _describe(self) -> tuple[tuple[str, str], ...]:
        """All else that decides the result, or where it is stored."""
        feed, inventory = self._feed, self._state.inventory
        described = {
            "the microbatch size": str(feed.unit),
            "the seed": str(feed.seed),
            **{f"the data's {name}": str(value) for name, value in feed.order.items()},
            **{f"the checksum of the data's {name}": code for name, code in feed.contents.items()},
            "state": ", ".join(inventory.entries),
            **settings.of_optimizers(inventory),
            **self._storing,
            **(fingerprints.of_arithmetic(self._state.device) if self._settings.exact else {}),
            "the model on rank 0": self._state.fingerprint,
            **fingerprints.of_modules(inventory.modules),
        }
        return tuple(described.items())

    def _steps(self, participant: Participant) -> Iterator[Step]:
        turn = participant.until_step(participant.membership.next_turn())
        if turn:
            self._lead(turn.plan.leads)
        while turn:
            step = self._step = Step(turn, participant, self._work, self._feed, self._state)
            self._bodies.begin()
            self._channel.mark(step.number)
            seeding.seed_all(seeding.derive(self._feed.seed, "step", step.number))
            participant.membership.note(entered=step.number)
            yield step
            if self._left:
                self._left = None
                participant.come_back()
            if not step._committed:
                raise JobError(
                    f"step {step.number} ended before its inner loop had: let `for batch in step:` "
                    "run to its end, as it yields more batches when a replica fails"
                )
            self._step, turn = None, step._turn
            if participant.stopping:
                turn = participant.try_to_stop(turn, left=False)
            turn = participant.until_step(turn)
        self._finish(participant)

    def _leave(self, raised: bool) -> None:
        step, participant = self._step, self._participant
        if not step or not participant:
            return
        # Before its commit a step has changed nothing that lasts, so it can simply be dropped.
        self._left = "torn" if raised and step._committed else "whole"
        self._work.rewind()
        if not raised:
            participant.leave(step._turn, self._settings.last_keep)

    def _close_after_break(self, participant: Participant) -> None:
        if (step := self._step) is None:
            raise JobError("job.steps() was called, but the loop over it never ran")
        if self._left is None:
            self._leave_late(step)
        if self._left == "torn":
            text = f"an exception cut the body of step {step.number} short, so it is not stored"
            if self._site.ticket:
                raise JobError(f"{text}; let exceptions leave the `with` block, or use job.stop()")
            warnings.warn(text, stacklevel=3)
            self._finish_upload()
            return
        self._work.rewind()
        participant.until_step(participant.try_to_stop(step._turn, left=True))
        self._finish(participant)

    def _leave_late(self, step: Step) -> None:
        """A wrapper that the script still holds has hidden the moment of its break."""
        if step._committed and not self._bodies.is_as_usual():
            self._finish_upload()
            raise JobError(
                f"the model may have been changed after the loop was left in step {step.number}, "
                "so that step is not stored. The loop's iterator is still held, as by `bar = "
                "tqdm(enumerate(...))`, so paft could not see the break. End the loop with "
                "job.stop(), or change the model after the `with` block"
            )
        with self._bodies.modes_of_batches():
            self._leave(raised=False)

    def _finish_upload(self) -> None:
        with suppress(CheckpointError):
            self._saving.flush(UPLOAD_PATIENCE)

    def _finish(self, participant: Participant) -> None:
        self._finished = True
        self._channel.failpoint(participant.step, "end")

    def _lead(self, leads: bool) -> None:
        if leads != self._leads:
            self._leads = leads
            self._channel.lead(leads)

    def _before_update(self, *_: object) -> None:
        if self._step and not self._step._committed:
            raise JobError(
                f"optimizer.step() was called before step {self._step.number} was committed: call "
                "it after the inner loop, and let that loop run to its end"
            )


def _make_feed(data: Batches | int, seed: int | None, state: TrainState, site: Environment) -> Feed:
    seed = None if seed is None else whole("seed", seed, None)
    if isinstance(data, Batches):
        place = coordinates.of_batches(data._mesh, state.parameters, site.rank, site.size)
        return SampleFeed(data, data._seed if seed is None else seed, place)
    if not isinstance(data, SupportsIndex):
        raise TypeError(
            f"data must be paft.Batches or a number of microbatches, not a {type(data).__name__}; "
            "give Batches the dataset itself"
        )
    place = coordinates.of_model(state.parameters, site.rank, site.size)
    return Feed(whole("data", data), seed or 0, place)
