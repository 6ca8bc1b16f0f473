"""A job under a trainer, which takes its steps by explicit calls."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from types import SimpleNamespace
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from paft.checkpoint.internal import image
from paft.integrations.holders import stateful_in
from paft.integrations.resuming import Settings
from paft.training.arguments import whole
from paft.training.connection.environment import Environment
from paft.training.data.global_batch import of_first_launch
from paft.training.data.source import Data
from paft.training.data.stream import Stream, microbatches_per_step
from paft.training.errors import JobError
from paft.training.inner_loop import InnerLoop
from paft.training.job import Job
from paft.training.options import has_sync_groups
from paft.training.runtime import Runtime
from paft.training.setup import Setup
from paft.training.state.attributes import Partly

_DEFAULTS: Mapping[str, Any] = Job.__init__.__kwdefaults__ or {}
OPTIONS = frozenset(_DEFAULTS)


class Over(Exception):
    """The job has no step for this replica, though its trainer meant to take one."""


class Progress(Protocol):
    """What a trainer keeps of its own loop."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Driver:
    """Join it once the trainer is ready for its first batch. ``loop`` is the step under way."""

    def __init__(self, resources: ExitStack, options: Mapping[str, Any]) -> None:
        self._resources, self._options = resources, dict(options)
        self._options.pop("microbatches", None)
        self.runtime: Runtime | None = None
        self.loop: InnerLoop | None = None
        self._first_leader = Environment().first_leader
        self.settings: Settings | None = None  # from before the trainer loads its checkpoint
        self.unread = ""  # why it could not load the one that it was given
        # By a library's name: takes what `paft checkpoint import` kept of that library's loop.
        self.importers: dict[str, Callable[[Any], None]] = {}

    @property
    def leads(self) -> bool:
        return self.runtime.leads if self.runtime else self._first_leader

    @property
    def weights_differ(self) -> bool:
        """Then an evaluation must give all the leader's figures, for them to decide alike."""
        return has_sync_groups(self._options)

    def join(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        data: Data,
        *,
        state: Mapping[str, object],
        progress: Progress,
        watched: Mapping[str, Partly],
        steps: range,
    ) -> None:
        """The model is at ``steps.start``, unless a peer or a checkpoint has a state to give."""

        def load(stored: dict[str, Any]) -> None:
            progress.load_state_dict(stored)
            if steps.start:  # to undo what the trainer's checkpoint held is no change by the run
                setup.state.follow()

        options = {**_DEFAULTS, **self._options}
        options["state"] = {**state, **(options["state"] or {})}
        setup = Setup(model, optimizer, data, options, under_trainer=True)
        carried, inventory = setup.state.carried, setup.state.inventory
        carried["trainer"] = SimpleNamespace(state_dict=progress.state_dict, load_state_dict=load)
        for name, importer in self.importers.items():
            carried[name] = SimpleNamespace(state_dict=dict, load_state_dict=importer)
        for name, holder in watched.items():
            inventory.others[f"{name}."] = holder
            for path, each in stateful_in(holder, inventory.optimizers):
                carried[f"{name}.{path}"] = each
        self._entered = self._resources.enter_context(ExitStack())
        self._entered.enter_context(setup.entered())
        assert self.settings
        with self.settings.put_back():
            self.runtime = self._entered.enter_context(Runtime(setup, steps))
        self.loop = self.runtime.begin_step()
        if self.unread and not self.step:  # it may be gone because the job has got further
            raise JobError(f"{self.unread}, and the job has no state of its own; name another")

    @property
    def step(self) -> int:
        """That of the state which this replica holds."""
        holds = self.runtime and self.runtime.rank.holds
        return holds[1] if holds else 0

    @property
    def committed(self) -> bool:
        """Whether the trainer is past a step's commit, and has not asked for the next."""
        return bool(self.loop and self.loop.committed)

    @property
    def place(self) -> tuple[int, int, int] | None:
        """As ``DataSource.place``, for the first microbatch that is yet to be committed."""
        if not (self.runtime and self.loop):
            return None
        step = self.loop.microbatches
        return self.runtime.setup.source.place(step[-1] + 1 if self.committed else step[0])

    def advance(self) -> InnerLoop:
        """The step to take next. Peers and checkpoints get the state as it is now."""
        if self.runtime and self.committed:
            self.runtime.end_step()
            self.loop = self.runtime.begin_step()
        if not self.loop:
            raise Over
        return self.loop

    def once(self, function: Callable[[], Any]) -> Any:
        """As ``Job.once``, for a job that has been joined."""
        assert self.runtime
        return self.runtime.tasks.once(function, leads=self.leads)

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], name: str = ""
    ) -> list[Any]:
        """As ``Job.map``, for a job that has been joined. Calls of each name are counted apart."""
        assert self.runtime
        return self.runtime.setup.maps.run(self.runtime.tasks, function, list(items), name)

    def compute(self, run: Callable[[int, Any], Any]) -> list[Any]:
        """Commit the step. Gives every replica what ``run(position, batch)`` gave, in order."""
        loop = self.loop
        assert loop
        loop.begin()
        try:
            while batch := loop.next_batch():
                output = image.to_bytes(run(loop.position, batch.value))
                assert loop.work.entry
                loop.work.entry.output = output
        finally:
            loop.interrupt()
        return [image.from_bytes(entry.output) for entry in loop.work.heard]

    def finish(self) -> None:
        """End the job at the trainer's present state, and store that."""
        if not self.runtime:
            return
        if self.committed:
            self.runtime.rank.stop()
            with suppress(Over):
                self.advance()
        self.runtime.leave(raised=False)
        self.loop = None
        self._entered.close()

    def warn(self, text: str) -> None:
        assert self.runtime
        self.runtime.setup.state.warn(text)

    def allow(self, seconds: float) -> AbstractContextManager[None]:
        return self.runtime.allow(seconds) if self.runtime else nullcontext()


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(f"{unknown[0]!r} is not an option of paft.Job, which has {sorted(OPTIONS)}")
    if options.get("on_failure") == "shrink":
        raise ValueError(
            "on_failure='shrink' cannot go with a trainer, which counts on the steps of an epoch"
        )
    return dict(options)


def microbatches_of(
    data: object, accumulation: int, ranks: int, options: Mapping[str, Any], size: int | None = None
) -> int:
    """``size`` is the batch size that the script gave."""
    given = options.get("microbatches")
    if not isinstance(data, Stream):
        return (
            of_first_launch(accumulation, options, size)
            if given is None
            else whole("microbatches", given)
        )
    if given is not None:
        raise ValueError(
            "a paft.Stream has its own number of microbatches; leave microbatches= out"
        )
    return max(1, microbatches_per_step(data) // ranks)


def refuse(settings: Mapping[str, tuple[object, str]]) -> None:
    """Each setting's name, whether it is set, and why it cannot be honoured."""
    for name, (is_set, reason) in settings.items():
        if is_set:
            raise JobError(f"paft cannot honour {name}: {reason}")
