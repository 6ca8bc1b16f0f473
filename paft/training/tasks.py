"""Work between steps that the replicas share, and that outlives any of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from paft.checkpoint.internal import CheckpointError, ReplicaRanks, image
from paft.control.client import RankInfo
from paft.control.shelf import INLINE_BYTES, Data, Fetcher, Shelf
from paft.protocol.member import RankReport
from paft.protocol.messages import BEFORE_LOOP, Claim, Grant
from paft.protocol.plans import FinishPlan
from paft.protocol.rank import Ended, Rank
from paft.protocol.settings import JobSettings
from paft.timing import LONG_WAIT
from paft.training.connection.coordinator import CoordinatorClient
from paft.training.connection.environment import Environment
from paft.training.data import seeding
from paft.training.errors import JobError

if TYPE_CHECKING:
    from paft.training.runtime import Runtime

_SHELF = Shelf()  # the process's, as a restarted replica runs through the script's earlier jobs too
_LEADERS_OWN = b"-"  # in place of a result that only a leader can have, by calling the function


class Tasks:
    def __init__(self, env: Environment, device: torch.device, runtime: "Runtime | None") -> None:
        """There is no ``runtime`` before the script's loop."""
        self.ranks, self._env, self._device = ReplicaRanks(env.rank, env.size), env, device
        self._runtime = runtime  # while the coordinator can be asked
        self._early: CoordinatorClient | None = None
        self.stood_in = False  # an earlier result stood in for that of a step which does not count
        self._seen: Counter[str] = Counter()
        self._place = BEFORE_LOOP
        self._maps = BEFORE_LOOP, -1  # the place of the last map, and its number there
        self._latest: dict[str, Data] = {}  # the last result of each call of ``once`` in the loop
        self._closed = self._lingers = False

    def begin(self, label: str, count: int) -> "Task":
        runtime = self._between_batches()
        # Without a launcher, the coordinator may end with the first replica's loop.
        if not runtime or not runtime.rank.holds or (runtime.finished and not self._env.spec):
            return Task(None, self.ranks, Claim("", count, 0, 0))
        self._lingers |= runtime.finished
        return Task(runtime, self.ranks, self._claim(f"{label} {_call_site()}", count))

    def map(self, function: Callable[[Any], Any], items: Sequence[Any], seed: int) -> list[Any]:
        task = self.begin("map", len(items))
        place = self._runtime.rank.report.place if self._runtime else BEFORE_LOOP
        self._maps = place, (call := self._maps[1] + 1 if self._maps[0] == place else 0)
        if not items:
            return []
        for item in task:
            task.progress()
            with seeding.preserved():
                seeding.seed_all(seeding.derive(seed, "map", place + 1, call, item))
                task.done[item] = self._encode(function(items[item]))
        with self._unhurried():
            return [_decode(parts[0]) for parts in task.results]

    def once(self, function: Callable[[], Any], *, leads: bool) -> Any:
        runtime, site = self._runtime, _call_site()
        if not (runtime and runtime.loop) or runtime.left or runtime.finished:
            return self._once_outside(function, site, leads=leads)
        self._between_batches()
        if not runtime.rank.holds:  # another replica has stopped, so this step must leave no trace
            self.stood_in = True
            return _decode(self._latest.get(site, b""))
        task = Task(runtime, self.ranks, replace(self._claim(site, 1), for_leader=True))
        for item in task:
            with seeding.preserved():
                value = function()
            try:
                task.done[item] = self._encode(value)
            except CheckpointError as error:
                raise TypeError(
                    "job.once() sends its function's result to every replica, so return plain "
                    f"values and tensors, or nothing, and not this {type(value).__name__}"
                ) from error
        self._latest[site] = task.results[0][0]
        with self._unhurried():
            return _decode(self._latest[site])

    def forget(self) -> None:
        """Free the results of earlier steps, which every member has passed."""
        if self._runtime and (holds := self._runtime.rank.holds):
            _SHELF.forget(c.task for c in _SHELF.claims() if c.is_stale(self._env.job, holds))

    def finish(self) -> None:
        """The job's block ends in order. Others may yet come for a result that this rank holds."""
        if not (self._env.spec and (runtime := self._runtime) and runtime.finished):
            return
        if self._lingers and _SHELF.claims():
            with suppress(Ended):
                runtime.run(runtime.rank.claim(self._claim("end", 0)))
        runtime.rank.close()
        runtime.speak()

    def close(self) -> None:
        self._runtime, self._closed, self._latest = None, True, {}
        _SHELF.forget(claim.task for claim in _SHELF.claims() if not claim.lasting)
        _SHELF.close_if_empty()

    def _between_batches(self) -> "Runtime | None":
        loop = self._runtime.open_loop if self._runtime else None
        if loop and loop.begun and not loop.committed:
            raise JobError("job.evaluate() and job.once() belong outside the inner loop")
        return self._runtime

    def _claim(self, label: str, count: int, *, lasting: bool = False) -> Claim:
        """Replicas are at the same task if the same calls brought them to it, at the same step."""
        self.forget()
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
        if self._closed or not self._env.spec or (self._runtime and _is_cut_short(self._runtime)):
            return function() if leads else None
        runtime, own = self._runtime, []
        claim = replace(self._claim(site, 1, lasting=True), for_leader=True, leads=leads)
        self._lingers |= claim.place != BEFORE_LOOP
        # The leader has then ended its block without this call, as when it alone broke out.
        skipped = runtime and runtime.finished and not leads and _recalled(runtime.rank) is None
        with self._connected() as coordinator:
            task = Task(runtime or coordinator, self.ranks, claim)
            for item in task:
                task.done[item] = _LEADERS_OWN
                if not skipped:
                    with seeding.preserved():
                        own.append(function())
                    with suppress(CheckpointError):
                        task.done[item] = self._encode(own[0])
        if not task.results or task.results[0][0] == _LEADERS_OWN:
            return own[0] if own else function() if leads else None
        with self._unhurried():
            value = _decode(task.results[0][0])
        return own[0] if own and (not self.ranks.rank or type(own[0]) is not type(value)) else value

    @contextmanager
    def _connected(self) -> Iterator[CoordinatorClient | None]:
        """Before ``job.steps`` a rank connects only for the one task, and does not join the job."""
        env, spec = self._env, self._env.spec
        if self._runtime or self._early or not spec:
            yield self._early
            return
        where = env.rank, env.size, spec.address, env.job, spec.directions
        info, device = RankInfo("", spec.life, spec.replica, *where), self._device
        report = RankReport(env.rank, env.host, JobSettings(0, 0), place=BEFORE_LOOP)
        rank, broadcast = Rank(report, leads=False), partial(env.broadcast, device)
        coordinator = self._early = CoordinatorClient(info, rank, device, broadcast)
        try:
            yield coordinator
        except Ended as ended:
            raise JobError(f"job.once() cannot go on: {ended}") from None
        finally:
            self._early = None
            coordinator.close()

    def _encode(self, value: object) -> bytes:
        with self._unhurried():
            data = b"" if value is None else image.to_bytes(value)
        return b"" if self.ranks.rank else data  # everyone gets rank 0's

    @contextmanager
    def _unhurried(self) -> Iterator[None]:
        """Copying a result takes as long as it is large."""
        before = self._runtime.rank.allow(LONG_WAIT) if self._runtime else 0.0
        try:
            yield
        finally:
            if self._runtime:
                self._runtime.rank.allow(before)


class Task:
    """Yields the items that this replica is to do. Put each one's result in ``done``."""

    def __init__(
        self, link: "Runtime | CoordinatorClient | None", ranks: ReplicaRanks, claim: Claim
    ) -> None:
        self._link, self._ranks, self._claim = link, ranks, claim
        self.done: dict[int, bytes] = {}
        self.results: Sequence[Sequence[Data]] = ()  # by item and rank, once all are done

    def __iter__(self) -> Iterator[int]:
        if not (link := self._link):
            yield from range(self._claim.count)
            ranks = self._ranks.gather(list(self.done.values()), list[bytes])
            self.results = list(zip(*ranks, strict=True))
            return
        coordinator = link if isinstance(link, CoordinatorClient) else link.coordinator
        claim, ip = self._claim, coordinator.address
        try:
            with closing(Fetcher(_SHELF, claim, ip, self.progress)) as fetcher:
                while not (grant := self._ask(coordinator, claim)).results or grant.offer:
                    if not (grant.items or grant.offer):  # this replica's other ranks skip it
                        return
                    yield from (item for item in grant.items if item not in self.done)
                    done = {item: self.done[item] for item in grant.items}
                    whole = grant.offer and self._fetch(fetcher, grant)
                    claim = replace(
                        self._claim,
                        results={i: (_SHELF.label(claim, data, ip),) for i, data in done.items()},
                        shelved=any(len(data) > INLINE_BYTES for data in done.values()),
                        fetched=(grant.epoch, grant.offer) if whole else None,
                        shelf=_SHELF.address,
                    )
                # An orphan makes no offer first. The fetcher bounds this wait for its own ranks.
                while not self._fetch(fetcher, grant):
                    pass
        finally:
            link.rank.release()

    def progress(self) -> None:
        """So that a long task is not taken for a hang."""
        if self._link:
            self._link.rank.work()

    def _ask(self, coordinator: CoordinatorClient, claim: Claim) -> Grant:
        script = coordinator.rank.claim(claim)
        if self._link and not isinstance(self._link, CoordinatorClient):
            grant = self._link.run(script)
        else:
            try:
                while True:
                    answered = cast(Callable[[], bool], next(script))
                    coordinator.flush()
                    coordinator.wait_for(answered)
            except StopIteration as end:
                grant = end.value
        _SHELF.forget(grant.freed)
        return grant

    def _fetch(self, fetcher: Fetcher, grant: Grant) -> bool:
        results: list[list[Data]] = [[] for _ in grant.results]
        for item, labels in enumerate(grant.results):
            for label in labels:
                if (data := fetcher.get(label, grant.sources.get(item, ""))) is None:
                    return False
                results[item].append(data)
        self.results = results
        return True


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


def _decode(data: Data) -> Any:
    return image.from_bytes(cast(bytes, data)) if data else None


def _call_site() -> str:
    frame, lines = inspect.currentframe(), []
    while frame:
        lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return xxh3_64_hexdigest(repr(lines).encode())
