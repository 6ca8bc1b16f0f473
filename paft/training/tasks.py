"""Work between steps that the replicas share, and that outlives any of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from paft.checkpoint.internal import ReplicaRanks
from paft.control.client import RankInfo
from paft.control.stock import Memory
from paft.protocol.history import StateId
from paft.protocol.member import RankReport
from paft.protocol.messages import BEFORE_LOOP, Claim, Given
from paft.protocol.plans import FinishPlan
from paft.protocol.rank import Ended, Rank
from paft.protocol.settings import JobSettings
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.connection.environment import Environment
from paft.training.data import seeding
from paft.training.errors import JobError
from paft.training.task import SHELF, Task, UnsendableError, decode, encode, open_shelf

if TYPE_CHECKING:
    from paft.training.inner_loop import InnerLoop
    from paft.training.runtime import Runtime

# In place of a result that only a leader can have, by calling the function.
_LEADERS_OWN = np.zeros(1, np.uint8)


class Tasks:
    """Names each task, so that replicas meet at it, and says who can share it."""

    def __init__(self, env: Environment, device: torch.device, runtime: "Runtime | None") -> None:
        """There is no ``runtime`` before the script's loop."""
        self.ranks, self._env, self._device = ReplicaRanks(env.rank, env.size), env, device
        self._runtime = runtime  # while the coordinator can be asked
        self._early: CoordinatorClient | None = None
        self.stood_in = False  # an earlier result stood in for that of a step which does not count
        self._seen: Counter[str] = Counter()
        self._place = BEFORE_LOOP
        self._latest: dict[str, Memory] = {}  # the last result of each call of ``once`` in the loop
        self._closed = self._lingers = self._busy = False
        self._began = runtime is not None
        if runtime and ((env.replicas > 1 and not env.rank) or SHELF.address):
            open_shelf(runtime.coordinator)  # a peer may have a result for it before it maps

    @property
    def in_loop(self) -> bool:
        runtime = self._runtime
        return bool(runtime and runtime.open_loop and not runtime.finished)

    @property
    def holds(self) -> StateId | None:
        return self._runtime.rank.holds if self._runtime else None

    def position(self) -> tuple[int, int]:
        """A step, and 0 before the loop, 1 before the batches, 2 after them, 3 after the loop."""
        if (loop := self._between_batches()) and self.in_loop:
            return loop.number, 1 + loop.committed
        return 0, 3 if self._began else 0

    def begin(self, label: str, count: int) -> Task:
        self._between_batches()
        runtime = self._runtime
        # Without a launcher, the coordinator may end with the first replica's loop.
        if not runtime or not runtime.rank.holds or (runtime.finished and not self._env.spec):
            return Task(None, self.ranks, Claim("", count, 0, 0))
        self._lingers |= runtime.finished
        return Task(runtime, self.ranks, self._claim(f"{label} {_call_site()}", count))

    @contextmanager
    def mapping(self, label: str, given: Given) -> Iterator[Task]:
        """A map without items has one that is empty, so that replicas compare their counts."""
        count = max(given.length, 1)
        with ExitStack() as stack:
            if self.in_loop and self.holds:
                task = Task(
                    self._runtime, self.ranks, replace(self._claim(label, count), given=given)
                )
            elif self.in_loop or self._is_alone:
                task = Task(None, self.ranks, Claim("", count, 0, 0))
            else:
                link = stack.enter_context(self._connected())
                leads = self._runtime.leads if self._runtime else self._env.first_leader
                task = Task(
                    link, self.ranks, replace(self._lasting(label, count, leads), given=given)
                )
            self._busy = True
            stack.callback(setattr, self, "_busy", False)
            yield task

    def once(self, function: Callable[[], Any], *, leads: bool) -> Any:
        site = _call_site()
        if self.in_loop or self._busy:
            self._between_batches()
        if not self.in_loop:
            return self._once_outside(function, site, leads=leads)
        if not self.holds:  # another replica has stopped, so this step must leave no trace
            self.stood_in = True
            return decode(self._latest.get(site, encode(None)))
        task = Task(self._runtime, self.ranks, replace(self._claim(site, 1), for_leader=True))
        for item in task:
            with seeding.preserved():
                value = function()
            try:
                task.done[item] = task.encode(value)
            except UnsendableError as error:
                raise TypeError(
                    "job.once() sends its function's result to every replica, so return plain "
                    f"values and tensors, or nothing, and not this {type(value).__name__}"
                ) from error
        self._latest[site] = task.results[0]
        with task.unhurried():
            return decode(task.results[0])

    def end_step(self) -> None:
        self._forget()
        SHELF.trim()

    def finish(self) -> None:
        """The job's block ends in order. Others may yet come for a result that this rank holds."""
        if not (self._env.spec and (runtime := self._runtime) and runtime.finished):
            return
        if self._lingers and SHELF.has_fetched():
            with suppress(Ended):
                runtime.run(runtime.rank.claim(self._claim("end", 0)))
        runtime.rank.close()
        runtime.speak()

    def close(self) -> None:
        self._runtime, self._closed, self._latest = None, True, {}
        SHELF.forget(claim.task for claim in SHELF.claims() if not claim.lasting)
        SHELF.close_if_empty()

    def _forget(self) -> None:
        """Free the results of earlier steps, which every member has passed."""
        if holds := self.holds:
            SHELF.forget(c.task for c in SHELF.claims() if c.is_stale(self._env.job, holds))

    def _between_batches(self) -> "InnerLoop | None":
        if self._busy:
            raise JobError("the function of job.map cannot call job.map, job.once or job.evaluate")
        loop = self._runtime.open_loop if self._runtime else None
        if loop and loop.begun and not loop.committed:
            raise JobError("job.map(), job.evaluate() and job.once() belong outside the inner loop")
        return loop

    @property
    def _is_alone(self) -> bool:
        """Outside the loop: whether no other replica can meet this one."""
        runtime = self._runtime
        return self._closed or not self._env.spec or bool(runtime and _is_cut_short(runtime))

    def _lasting(self, label: str, count: int, leads: bool) -> Claim:
        claim = replace(self._claim(label, count, lasting=True), leads=leads)
        self._lingers |= claim.place != BEFORE_LOOP
        return claim

    def _claim(self, label: str, count: int, *, lasting: bool = False) -> Claim:
        """Replicas are at the same task if the same calls brought them to it, at the same step."""
        self._forget()
        rank = self._runtime.rank if self._runtime else None
        holds, place = (rank.holds, rank.report.place) if rank else (None, BEFORE_LOOP)
        where = f"{holds} {place}"
        if lasting:  # a replica that broke out, one that did not and a restarted one must meet
            step = holds[1] if holds else rank and _recalled(rank)
            where, place = f"after {step}", BEFORE_LOOP if step is None else place
        if self._place != place:
            self._place, self._seen = place, Counter()
        self._seen[name := f"{self._env.job} {where} {label}"] += 1
        name = f"{name} {self._seen[name]}"
        return Claim(name, count, 0, place, job=self._env.job, holds=holds, lasting=lasting)

    def _once_outside(self, function: Callable[[], Any], site: str, *, leads: bool) -> Any:
        """Here a result need not be able to travel, such as a logger that the leader makes."""
        if self._is_alone:
            return function() if leads else None
        runtime, own = self._runtime, []
        claim = replace(self._lasting(site, 1, leads), for_leader=True)
        # The leader has then ended its block without this call, as when it alone broke out.
        skipped = runtime and runtime.finished and not leads and _recalled(runtime.rank) is None
        with self._connected() as link:
            task = Task(link, self.ranks, claim)
            for item in task:
                task.done[item] = _LEADERS_OWN
                if not skipped:
                    with seeding.preserved():
                        own.append(function())
                    with suppress(UnsendableError):
                        task.done[item] = task.encode(own[0])
        if not task.results or len(task.results[0]) == len(_LEADERS_OWN):
            return own[0] if own else function() if leads else None
        with task.unhurried():
            value = decode(task.results[0])
        return own[0] if own and (not self.ranks.rank or type(own[0]) is not type(value)) else value

    @contextmanager
    def _connected(self) -> Iterator["Runtime | CoordinatorClient | None"]:
        """Before ``job.steps`` a rank connects only for the one task, and does not join the job."""
        env, spec = self._env, self._env.spec
        if self._runtime or self._early or not spec:
            yield self._runtime or self._early
            return
        where = env.rank, env.size, spec.address, env.job, spec.directions
        info, device = RankInfo("", spec.life, spec.replica, *where), self._device
        report = RankReport(env.rank, env.host, JobSettings(0, 0), place=BEFORE_LOOP)
        rank, broadcast = Rank(report, leads=False), partial(env.broadcast, device)
        coordinator = self._early = CoordinatorClient(info, rank, device, broadcast)
        try:
            rank.note_shelf(SHELF.address)
            yield coordinator
        except Ended as ended:
            raise JobError(f"work before the step loop cannot go on: {ended}") from None
        finally:
            self._early = None
            coordinator.close()


def _is_cut_short(runtime: "Runtime") -> bool:
    """Whether the script left its loop at a point at which no other replica can meet it."""
    if runtime.finished:
        return False
    rank, loop = runtime.rank, runtime.loop
    in_batches = runtime.left and loop and loop.begun and not loop.committed
    return bool(
        in_batches or runtime.left == "torn" or rank.dismissal or isinstance(rank.plan, FinishPlan)
    )


def _recalled(rank: Rank) -> int | None:
    """The step at which the job had ended before this life began, if it had."""
    return rank.plan.recall if isinstance(rank.plan, FinishPlan) else None


def _call_site() -> str:
    """A restarted script may call its trainer from another line, so that is left out."""
    frame, lines, end = inspect.currentframe(), [], None
    while frame:
        lines.append((frame.f_code.co_name, frame.f_lineno))
        if frame.f_globals.get("__name__", "").startswith("paft.integrations."):
            end = len(lines)
        frame = frame.f_back
    return xxh3_64_hexdigest(repr(lines[:end]).encode())
