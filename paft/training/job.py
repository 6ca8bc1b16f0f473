"""The job, as the training script sees it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Literal, Self, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from paft.checkpoint.internal import MAX_STEP
from paft.training.arguments import whole
from paft.training.data.batches import Indexable
from paft.training.data.source import Data
from paft.training.errors import JobError
from paft.training.evaluation import Evaluation
from paft.training.features.diloco import DiLoCo
from paft.training.leaving import Watched
from paft.training.runtime import Runtime
from paft.training.setup import Setup
from paft.training.step import Step
from paft.training.tasks import Tasks

T = TypeVar("T")
Item = TypeVar("Item")


class Job:
    """Trains a model on however many replicas there are, through their failures.

    Args:
        model: A module, or a dict of several by name.
        optimizer: An optimizer, or a dict of several by name.
        data: ``Batches``, a ``Stream``, a ``DataLoader``, or the number of microbatches a step,
            whose indices are then yielded.
        microbatches: How many of a ``DataLoader``'s batches make a step. By default one for each
            replica that the first launch asked for.
        state: Whatever else must survive, by name: objects with ``state_dict`` and
            ``load_state_dict``, or dicts. Change it only after the inner loop, on every replica.
        checkpoint_dir: A folder or fsspec URL. The job resumes from the newest checkpoint there.
        checkpoint_every: Steps between checkpoints. The last step is always stored.
        exact: Make the result bit-identical for any number of replicas and any faults. It turns
            on torch's deterministic algorithms.
        on_failure: Whether survivors take over a lost replica's microbatches, or the step shrinks
            and leaves them to the next.
        seed: For the random numbers of training. By default that of ``Batches``, or else the
            one that the script gave torch, or else 0.
        snapshot_every: Steps between snapshots in host memory; 0 for none. By default every
            step, if a copy is cheap beside it.
        verify_every: Steps between comparisons of the replicas' states, beyond those before each
            checkpoint and snapshot; 0 for none.
        resume_from: Another run's checkpoints, to start from while this run has none.
        keep: How many of the newest checkpoints to keep; None for all.
        keep_every: Also keep those whose step is a multiple of this.
        compress: Whether to compress checkpoints. Turn it off for very fast disks.
        gradients: Whether checkpoints hold the step's gradients too.
        storage_options: For the fsspec filesystem.
        between_buildings: ``"bf16"`` or ``"int8"`` compresses the gradients that cross between
            buildings, and with a ``DiLoCo`` each building takes its own steps.
        audit_every: Steps between audits, in which replicas repeat some of each other's batches.
            It also has suspect gradients repeated before they count.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Mapping[str, Optimizer],
        data: Data | DataLoader[Any] | int,
        *,
        microbatches: int | None = None,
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
        between_buildings: Literal["bf16", "int8"] | DiLoCo | None = None,
        audit_every: int | None = None,
    ) -> None:
        given = locals()
        options = {name: given[name] for name in Job.__init__.__kwdefaults__ or ()}
        self._setup = Setup(model, optimizer, data, options)
        self._resources: ExitStack | None = None
        self._runtime: Runtime | None = None  # once the script has reached its loop

    @property
    def is_leader(self) -> bool:
        """True on one rank of the job. It can change at a commit, and in ``once``."""
        return self.is_lead_replica and self._setup.env.rank == 0

    @property
    def is_lead_replica(self) -> bool:
        """True on every rank of the leader's replica."""
        return self._runtime.leads if self._runtime else self._setup.env.first_leader

    def steps(self, n: int | None = None, *, epochs: int | None = None) -> Iterator[Step]:
        """Yield those of the steps 1 to ``n``, or of ``epochs``, that are still to do."""
        if n is None and epochs is None:
            raise TypeError("give job.steps() a number of steps, or epochs=")
        if self._resources is None:
            raise JobError("use the job as a context manager: `with paft.Job(...) as job:`")
        if self._runtime:
            raise JobError("job.steps() can be called once; give it the steps of all epochs")
        if epochs is not None:
            self._setup.source.end_after(whole("epochs", epochs, 0))
        steps = range(MAX_STEP if n is None else whole("the number of steps", n, 0))
        runtime = self._runtime = self._resources.enter_context(Runtime(self._setup, steps))
        return Watched(_steps(runtime), runtime.leaving.notice)

    def evaluate(
        self,
        dataset: Indexable,
        *,
        microbatch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Evaluation:
        """One pass over ``dataset``, shared among the replicas that call this at the same point."""
        return Evaluation(self._tasks, self._setup.source, dataset, microbatch_size, collate_fn)

    def map(self, function: Callable[[Item], T], items: Iterable[Item], /) -> list[T]:
        """Share out ``function(item)`` among the replicas. All get the results, in order.

        Call this on every replica, outside the inner loop. Each item runs under a seed of its own,
        on all the ranks of one replica, and must leave the job's state unchanged.
        """
        return self._setup.maps.run(self._tasks, function, list(items))

    def once(self, function: Callable[[], T], /) -> T | None:
        """Have the lead replica call ``function``, or another if that dies before it is done.

        Call this on every replica, inside the job's block. They all wait, and get what it returned.
        """
        value: T | None = self._tasks.once(function, leads=self.is_lead_replica)
        return value

    def stop(self) -> None:
        """End the whole job after this step. A call on one replica is enough."""
        if not self._runtime:
            raise JobError("call job.stop() inside the loop over job.steps()")
        self._runtime.rank.stop()

    def roll_back(self, step: int, skip: int = 0) -> None:
        """After this step, go back to the newest kept state at or before ``step``.

        The data then goes on ``skip`` steps' worth later. A call on one replica is enough.
        """
        if not (self._runtime and (loop := self._runtime.open_loop)):
            raise JobError("call job.roll_back() inside the loop over job.steps()")
        if whole("step", step, 0) > loop.number:
            raise ValueError(f"job.roll_back() cannot go from step {loop.number} on to {step}")
        self._runtime.roll_back(int(step), whole("skip", skip, 0))

    @contextmanager
    def allow(self, seconds: float) -> Iterator[None]:
        """Let the code in the block, such as an evaluation, take this long without being hung."""
        if not seconds > 0:
            raise ValueError(f"job.allow() takes a positive number of seconds, not {seconds!r}")
        with self._runtime.allow(float(seconds)) if self._runtime else nullcontext():
            yield

    def __enter__(self) -> Self:
        if self._resources is not None:
            raise JobError("a job can be entered once; make a new one")
        self._resources = ExitStack()
        self._resources.enter_context(self._setup.entered())
        return self

    def __exit__(self, *failure: Any) -> bool | None:
        assert self._resources
        return self._resources.__exit__(*failure)

    @property
    def _tasks(self) -> Tasks:
        return (self._runtime or self._setup).tasks


def _steps(runtime: Runtime) -> Iterator[Step]:
    while loop := runtime.begin_step():
        runtime.leaving.bodies.begin()
        yield Step(loop)
        if runtime.finished:  # when the script left a step that did not count
            return
        runtime.end_step()
