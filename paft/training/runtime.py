"""The one owner of a job's steps on a rank. ``Job`` and the trainers' adapters both call it.

    while loop := runtime.begin_step():
        loop.begin()
        while batch := loop.next_batch():
            ...  # forward and backward
        ...  # optimizer.step()
        runtime.end_step()

``Rank`` has the protocol's rules and says what is due. ``Boundary`` does that between steps, and an
``InnerLoop`` within one. Whatever only some jobs need is a ``Feature``.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Literal, Self, TypeVar

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from paft import events
from paft.checkpoint.internal import MAX_STEP
from paft.collectives.transport.group import GroupError
from paft.compat import data_access
from paft.faults.kinds import Phase
from paft.fleet.messages import PREEMPTED
from paft.protocol.coordinator.rollbacks import on_the_grid
from paft.protocol.rank import Action, Ended, Rank, Result, Script, Trouble
from paft.training import determinism, interrupts
from paft.training.boundary import Boundary
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.connection.launcher import LauncherClient
from paft.training.ddp import lone_collectives
from paft.training.errors import (
    JobError,
    RefusedError,
    RolledBackError,
    UnrepeatableError,
    WrongUpdateError,
)
from paft.training.features.choice import features_of
from paft.training.inner_loop import InnerLoop
from paft.training.leaving import Leaving
from paft.training.recovery import healing
from paft.training.recovery.checkpointing import Checkpointing
from paft.training.recovery.restoring import Restoring
from paft.training.setup import Setup
from paft.training.tasks import Tasks

T = TypeVar("T")


class Runtime:
    """Making one joins the job. Use it as a context manager, inside ``setup.entered()``."""

    def __init__(self, setup: Setup, steps: range) -> None:
        """``steps`` runs from the step of the script's own state to the last one to take."""
        steps = range(steps.start, min(steps.stop, MAX_STEP))  # more is as good as endless
        self.setup, env, state = setup, setup.env, setup.state
        self.loop: InnerLoop | None = None  # of the step that the script is in, or has left
        self.left: Literal["whole", "torn"] | None = None
        self.finished = False
        self._ended = False  # by the coordinator, before the job was done
        self._leads = env.first_leader  # as the launcher last heard
        with ExitStack() as resources:
            resources.callback(lambda: env.close(finished=self.is_over, leads=self._leads))
            after_connection = resources.enter_context(ExitStack())
            if setup.settings.exact:
                resources.enter_context(determinism.deterministic(state.device))
            self.launcher = resources.enter_context(closing(LauncherClient(env.spec)))
            self.features = features_of(setup, self.launcher)
            for feature in self.features:
                resources.callback(feature.close)
            state.start()
            resources.callback(state.close)
            setup.source.begin(steps, self.allow)
            setup.source.seed.start(env.replica)
            resources.callback(setup.source.seed.end)
            # Peers wait for a replica that has connected, so all that is slow comes before.
            restoring = after_connection.enter_context(closing(Restoring(setup, steps)))
            if env.spec and env.replicas > 1:
                healing.make_room(state)
            self.launcher.mark(0)
            self.rank = Rank(setup.introduction(steps.stop), leads=env.first_leader)
            link = env.connect(), self.rank, state.device, partial(env.broadcast, state.device)
            self.coordinator = resources.enter_context(closing(CoordinatorClient(*link)))
            saves = Checkpointing(setup, steps, restoring, self.features, self.coordinator.tell)
            self.saves = after_connection.enter_context(closing(saves))
            self.boundary = Boundary(setup, self.coordinator, saves, self.features)
            self.tasks = resources.enter_context(closing(Tasks(env, state.device, self)))
            self.leaving = Leaving(self)
            self._watch_script(resources)
            self._resources = resources.pop_all()

    @property
    def leads(self) -> bool:
        return self.rank.leads and not self._ended

    @property
    def is_over(self) -> bool:
        return self.finished or self._ended

    # One step.

    def begin_step(self) -> InnerLoop | None:
        """Restore or heal if need be. None once the job is done, and its last state stored."""
        try:
            due = self.run(self.rank.next_step())
        except Ended as ended:
            if ended.preempted and not self.boundary.failure and interrupts.is_put_off():
                self.finished = True
                interrupts.deliver()  # here, where the script's own `except` can see it
            raise
        if not due:
            self._finish()
            interrupts.deliver()
            return None
        loop = self.loop = InnerLoop(self)
        self.launcher.mark(loop.number)
        for feature in self.features:
            feature.before_step(loop)
        loop.work.draws.begin_step(loop.number)
        return loop

    def end_step(self) -> None:
        """The script has made all of this step's changes to the state."""
        assert self.loop
        self.tasks.end_step()
        if self.left:  # another loop goes on with the steps
            self.left = None
            self.boundary.come_back()
        if not self.loop.committed:
            raise JobError(
                f"step {self.loop.number} ended before its inner loop had: let `for batch in "
                "step:` run to its end, as it yields more batches when a replica fails"
            )
        with self.checking():
            for feature in self.features:
                feature.after_step(self.loop)
        self.setup.maps.end_step()
        self.loop = None

    def leave(self, raised: bool) -> None:
        """The script breaks out of its loop at this moment, or an exception does."""
        if not self.loop:
            return
        # Before its commit a step has changed nothing that lasts, so it can simply be dropped.
        torn = self.loop.decided and (raised or not self.loop.committed)
        self.left = "torn" if torn else "whole"
        with suppress(JobError) if raised else nullcontext():  # it may be what was raised
            self.loop.work.rewind()
        if self.left == "whole" and not raised:
            for feature in self.features if self.loop.committed else ():
                feature.at_break(self.loop)
            self.boundary.leave()

    def close_early(self) -> None:
        """After ``leave``: end the whole job at the state that the script had then."""
        self.setup.work.rewind()
        self.run(self.rank.leave())
        self._finish()

    # What a script may ask for.

    def roll_back(self, step: int, skip: int) -> None:
        """Return once the request would survive the loss of the whole job."""
        ramp, first = self.setup.source.ramp, on_the_grid(self.setup.settings, step) + 1
        self.rank.roll_back(
            step, skip, sum(map(ramp.of, range(first, first + skip))) if ramp else 0
        )
        self.run(self.rank.await_record())
        self.boundary.pledge_request()

    @contextmanager
    def allow(self, seconds: float) -> Iterator[None]:
        with nullcontext() if self.is_over else self.coordinator.allowing(seconds):
            yield

    # For the parts of a step.

    def run(self, script: Script[T]) -> T:
        """Do each action that one of the rank's scripts asks for, and each of its waits."""
        result: Result = None
        while True:
            try:
                wanted = script.send(result)
            except StopIteration as end:
                value: T = end.value
                return value
            finally:
                self.speak()
            if isinstance(wanted, Action):
                result = self.attempt(partial(self.boundary.do, wanted))
            else:
                self.coordinator.wait_for(wanted)
                result = None

    def attempt(self, action: Callable[[], Result]) -> Result:
        try:
            return action()
        except GroupError as error:
            return Trouble(str(error))

    def speak(self) -> None:
        """Pass on what the rank has to say."""
        warnings = self.setup.state.warnings
        while warnings:
            self.coordinator.tell(events.Note(warnings.pop(0)), once=True)
        self.coordinator.flush()
        if self._leads != self.rank.leads:
            self._leads = self.rank.leads
            self.launcher.lead(self._leads)

    def reached(self, phase: Phase, step: int) -> None:
        for feature in self.features:
            feature.reached(phase, step)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """If a feature finds this process wrong in the block, it takes no further part."""
        try:
            yield
        except (RefusedError, UnrepeatableError) as error:
            text = str(error)
            # Without a folder, the only copy of that state is a snapshot that ends with the launch.
            if isinstance(error, RolledBackError | WrongUpdateError) and not self.saves.has_folder:
                assert self.loop
                advice = self.boundary.rescue(self.loop.plan, updated=self.loop.committed)
                text = f"{text}; {advice}" if advice else text
            if isinstance(error, RefusedError):
                self.run(self.rank.give_up(mismatch=text))
            else:
                self.run(self.rank.give_up(fatal=text))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> bool:
        launched = bool(self.setup.env.spec)
        with self._resources:
            self._resources.callback(setattr, self, "loop", None)
            try:
                if self.tasks.stood_in and isinstance(error, Exception) and self.leaving.excuses():
                    error = None
                if error is None and not self.finished:
                    self.leaving.close()
                elif isinstance(error, Exception) and not launched:
                    self.saves.finish_upload()
                if error is None:
                    self.tasks.finish()
            except Ended as ended:
                error = ended
            if isinstance(error, Ended):
                self._ended, self._leads, failure = True, False, self.boundary.failure
                if error.preempted and not failure:
                    raise SystemExit(PREEMPTED) from None
                if launched and not error.preempted:  # the launcher says why, once
                    raise SystemExit(1) from None
                raise failure or JobError(str(error)) from None
        return error is None

    def _watch_script(self, resources: ExitStack) -> None:
        """For what the script's own code may do at a wrong moment."""
        setup, env, state = self.setup, self.setup.env, self.setup.state
        resources.enter_context(data_access.listening(state.before_access))
        hooks = [register_optimizer_step_pre_hook(state.before_any_update)]
        for optimizer in state.inventory.optimizers:
            hooks.append(optimizer.register_step_pre_hook(self._before_update))
            hooks.append(optimizer.register_step_post_hook(self.leaving.bodies.updated))
            if not setup.under_trainer:  # trainers clear gradients at moments of their own
                hooks.append(optimizer.register_step_post_hook(setup.work.outside.updated))
        for hook in hooks:
            resources.callback(hook.remove)
        resources.enter_context(lone_collectives.refused(setup, lambda: self.open_loop))
        if not env.spec:
            resources.enter_context(
                interrupts.putting_off(lambda: not (self.finished or self.left))
            )

    @property
    def open_loop(self) -> InnerLoop | None:
        """That of the step whose body is running."""
        return None if self.left else self.loop

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self.loop and not self.loop.committed:
            raise JobError(
                f"optimizer.step() was called before step {self.loop.number} was committed: call "
                "it after the inner loop, and let that loop run to its end"
            )
        for feature in self.features if self.open_loop else ():
            feature.before_update(optimizer)

    def _finish(self) -> None:
        self.finished = True
        self.setup.work.draws.end()
        self.reached("end", self.rank.holds[1] if self.rank.holds else 0)
