"""The job, as the training script sees it."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

import msgspec
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paft.checkpoint.errors import CheckpointError
from paft.checkpoint.group import ReplicaRanks
from paft.checkpoint.job_checkpointer import JobCheckpointer
from paft.checkpoint.store.format import MAX_STEP
from paft.compat import data_access
from paft.fleet.messages import PREEMPTED
from paft.protocol.member import RankReport
from paft.protocol.messages import JobSettings
from paft.protocol.rank import Ended, Rank
from paft.timing import UPLOAD_PATIENCE
from paft.training import fingerprints
from paft.training.accumulation import Accumulation
from paft.training.actions import Actions
from paft.training.arguments import whole
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.connection.environment import Environment
from paft.training.connection.launcher import LauncherClient
from paft.training.data.batches import Batches
from paft.training.data.source import open_source
from paft.training.errors import JobError
from paft.training.inner_loop import InnerLoop
from paft.training.leaving import Bodies, Watched
from paft.training.recovery.checkpointing import Checkpointing
from paft.training.state import settings
from paft.training.state.train_state import TrainState
from paft.training.step import Step
from paft.training.stepper import Stepper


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
        env = self._env = Environment(self._state.device)
        self._source = open_source(data, seed, self._state.parameters, env.rank, env.size)
        every = whole("checkpoint_every", checkpoint_every)
        snapshots = None if snapshot_every is None else whole("snapshot_every", snapshot_every, 0)
        keep = None if keep is None else whole("keep", keep)
        keep_every = None if keep_every is None else whole("keep_every", keep_every)
        self._settings = JobSettings(
            steps=0,
            microbatches=self._source.microbatches,
            exact=bool(exact),
            shrink=on_failure == "shrink",
            checkpoint_every=0 if checkpoint_dir is None else every,
            snapshot_every=snapshots if env.memory_dir else 0,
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
        self._checkpointing = Checkpointing(
            lambda notify: JobCheckpointer(
                None if checkpoint_dir is None else os.fspath(checkpoint_dir),
                memory_dir=env.memory_dir,
                rank=env.rank,
                size=env.size,
                keep=keep,
                keep_every=keep_every,
                storage_options=storage_options,
                compress=compress,
                gradients=gradients,
                resume_from=None if resume_from is None else os.fspath(resume_from),
                notify=notify,
            ),
            self._state,
            self._source,
            gradients=gradients,
        )
        self._work = Accumulation(self._state, exact=exact, ranks=env.size)
        self._resources: ExitStack | None = None
        self._stepper: Stepper | None = None
        self._ended = False  # by the coordinator, before the job was done
        self._bodies = Bodies(self._state)

    @property
    def is_leader(self) -> bool:
        """True on one rank of the job. It can change at a commit."""
        return self.is_lead_replica and self._env.rank == 0

    @property
    def is_lead_replica(self) -> bool:
        """True on every rank of the leader's replica."""
        leads = self._stepper.rank.leads if self._stepper else self._env.first_leader
        return leads and not self._ended

    def steps(self, n: int) -> Iterator[Step]:
        """Yield those of the steps 1 to ``n`` that are still to do."""
        if self._resources is None:
            raise JobError("use the job as a context manager: `with paft.Job(...) as job:`")
        if self._stepper:
            raise JobError("job.steps() can be called once; give it the steps of all epochs")
        steps = min(whole("the number of steps", n, 0), MAX_STEP)  # more is as good as endless
        stepper = self._stepper = self._join(steps, self._resources)
        return Watched(self._steps(stepper), stepper.leave)

    def stop(self) -> None:
        """End the whole job after this step. Other ranks may take one more."""
        if not self._stepper:
            raise JobError("call job.stop() inside the loop over job.steps()")
        self._stepper.rank.stop()

    @contextmanager
    def allow(self, seconds: float) -> Iterator[None]:
        """Let the code in the block, such as an evaluation, take this long without being hung."""
        if not seconds > 0:
            raise ValueError(f"job.allow() takes a positive number of seconds, not {seconds!r}")
        with ExitStack() as stack:
            if self._stepper and not self._finished:
                coordinator = self._stepper.actions.coordinator
                stack.callback(coordinator.allow, coordinator.allow(float(seconds)))
            yield

    def __enter__(self) -> Self:
        if self._resources is not None:
            raise JobError("a job can be entered once; make a new one")
        resources = self._resources = ExitStack()
        resources.callback(lambda: self._env.close(finished=self._finished))
        resources.callback(self._source.close)
        resources.callback(self._work.close)
        resources.callback(self._checkpointing.close)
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
                if error is None and self._stepper and not self._finished:
                    self._close_after_break(self._stepper)
                elif isinstance(error, Exception) and not self._env.spec:
                    self._finish_upload()
            except Ended as ended:
                error = ended
            if isinstance(error, Ended):
                self._ended = True
                if self._env.spec:  # the launcher says why, once
                    raise SystemExit(PREEMPTED if error.preempted else 1) from None
                assert self._stepper
                raise self._stepper.actions.failure or JobError(str(error)) from None

    @property
    def _finished(self) -> bool:
        return self._ended or bool(self._stepper and self._stepper.finished)

    def _join(self, steps: int, resources: ExitStack) -> Stepper:
        env, state, source, work = self._env, self._state, self._source, self._work
        state.start()
        resources.enter_context(data_access.listening(state.before_access))
        resources.callback(register_optimizer_step_pre_hook(state.before_any_update).remove)
        launcher = resources.enter_context(closing(LauncherClient(env.spec, state.parameters)))
        launcher.mark(0)
        own = msgspec.structs.replace(self._settings, steps=steps, described=self._describe())
        report = RankReport(env.rank, env.host, own, state.fingerprint)
        rank = Rank(report, leads=env.first_leader)
        coordinator = CoordinatorClient(env.connect(), rank, state.device, env.broadcast)
        resources.callback(coordinator.close)
        self._checkpointing.tell, self._checkpointing.steps = coordinator.tell, steps
        launched, ranks = env.spec is not None, ReplicaRanks(env.rank, env.size)
        actions = Actions(
            coordinator, launcher, state, self._checkpointing, work, launched=launched
        )
        make_loop = partial(InnerLoop, actions, work, source, state, ranks)
        stepper = Stepper(actions, make_loop, source.seed, own.last_keep)
        return resources.enter_context(closing(stepper))

    def _describe(self) -> tuple[tuple[str, str], ...]:
        """All else that decides the result, or where it is stored."""
        source, inventory = self._source, self._state.inventory
        described = {
            "the microbatch size": str(source.unit),
            "the seed": str(source.seed),
            **{f"the data's {name}": str(value) for name, value in source.order.items()},
            **{
                f"the checksum of the data's {name}": code for name, code in source.contents.items()
            },
            "state": ", ".join(inventory.entries),
            **settings.of_optimizers(inventory),
            **self._storing,
            **(fingerprints.of_arithmetic(self._state.device) if self._settings.exact else {}),
            "the model on rank 0": self._state.fingerprint,
            **fingerprints.of_modules(inventory.modules),
        }
        return tuple(described.items())

    def _steps(self, stepper: Stepper) -> Iterator[Step]:
        while loop := stepper.begin_step():
            self._bodies.begin()
            yield Step(loop)
            stepper.end_step()

    def _close_after_break(self, stepper: Stepper) -> None:
        if (loop := stepper.loop) is None:
            raise JobError("job.steps() was called, but the loop over it never ran")
        if stepper.left is None:
            self._leave_late(stepper, loop)
        if stepper.left == "whole":
            stepper.close_early()
            return
        text = f"an exception cut the body of step {loop.number} short, so it is not stored"
        if self._env.spec:
            raise JobError(f"{text}; let exceptions leave the `with` block, or use job.stop()")
        warnings.warn(text, stacklevel=3)
        self._finish_upload()

    def _leave_late(self, stepper: Stepper, loop: InnerLoop) -> None:
        """A wrapper that the script still holds has hidden the moment of its break."""
        if loop.committed and not self._bodies.is_as_usual():
            self._finish_upload()
            raise JobError(
                f"the model may have been changed after the loop was left in step {loop.number}, "
                "so that step is not stored. The loop's iterator is still held, as by `bar = "
                "tqdm(enumerate(...))`, so paft could not see the break. End the loop with "
                "job.stop(), or change the model after the `with` block"
            )
        with self._bodies.modes_of_batches():
            stepper.leave(raised=False)

    def _finish_upload(self) -> None:
        with suppress(CheckpointError):
            self._checkpointing.flush(UPLOAD_PATIENCE)

    def _before_update(self, *_: object) -> None:
        if self._stepper and (loop := self._stepper.loop) and not loop.committed:
            raise JobError(
                f"optimizer.step() was called before step {loop.number} was committed: call "
                "it after the inner loop, and let that loop run to its end"
            )
