"""Work between steps that the replicas share, and that outlives any of them."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from paft.checkpoint.errors import CheckpointError
from paft.checkpoint.group import ReplicaRanks
from paft.checkpoint.state import image
from paft.training.data import seeding
from paft.training.errors import JobError
from paft.training.stepper import Stepper


class Tasks:
    def __init__(self, ranks: ReplicaRanks, job: int, *, launched: bool) -> None:
        self.ranks, self._job, self._launched = ranks, job, launched
        self.stepper: Stepper | None = None  # while the coordinator can be asked
        self._seen: Counter[str] = Counter()
        self._place = -1

    def begin(self, label: str, count: int, *, for_leader: bool = False) -> "Task":
        """Replicas are at the same task if the same calls brought them to it, at the same step."""
        stepper = self.stepper
        loop = stepper.loop if stepper and not stepper.left else None
        if loop and loop.begun and not loop.committed:
            raise JobError("job.evaluate() and job.once() belong outside the inner loop")
        # Without a launcher, the coordinator may end with the first replica's loop.
        if not stepper or not stepper.rank.holds or (stepper.finished and not self._launched):
            return Task(None, self.ranks, label, count, for_leader)
        if self._place != stepper.rank.report.place:
            self._place, self._seen = stepper.rank.report.place, Counter()
        name = f"{self._job} {stepper.rank.holds} {self._place} {label} {_call_site()}"
        self._seen[name] += 1
        return Task(stepper, self.ranks, f"{name} {self._seen[name]}", count, for_leader)

    def once(self, function: Callable[[], Any], *, leads: bool) -> Any:
        stepper = self.stepper
        if not (stepper and stepper.loop and stepper.rank.holds) or stepper.left:
            return function() if leads else None  # after the loop, a lost leader is started again
        task = self.begin("once", 1, for_leader=True)
        for item in task:
            with seeding.preserved():
                value = function()
            try:
                task.done[item] = b"" if value is None else image.to_bytes(value)
            except CheckpointError as error:
                raise TypeError(
                    "job.once() sends its function's result to every replica, so return plain "
                    f"values and tensors, or nothing, and not this {type(value).__name__}"
                ) from error
        return image.from_bytes(task.results[0][0]) if task.results[0][0] else None


class Task:
    """Yields the items that this replica is to do. Put each one's result in ``done``."""

    def __init__(
        self, stepper: Stepper | None, ranks: ReplicaRanks, name: str, count: int, for_leader: bool
    ) -> None:
        self._stepper, self._ranks, self._name = stepper, ranks, name
        self._count, self._for_leader = count, for_leader
        self.done: dict[int, bytes] = {}
        self.results: Sequence[Sequence[bytes]] = ()  # by item and rank, once all are done

    def __iter__(self) -> Iterator[int]:
        if not (stepper := self._stepper):
            yield from range(self._count)
            ranks = self._ranks.gather(list(self.done.values()), list[bytes])
            self.results = list(zip(*ranks, strict=True))
            return
        items: tuple[int, ...] = ()
        try:
            while not self.results:
                done = {item: self.done[item] for item in items}
                claim = stepper.rank.claim(
                    self._name, self._count, done, for_leader=self._for_leader
                )
                grant = stepper.actions.run(claim)
                items, self.results = grant.items, grant.results
                yield from (item for item in items if item not in self.done)
        finally:
            stepper.rank.release()

    def progress(self) -> None:
        """So that a long task is not taken for a hang."""
        if self._stepper:
            self._stepper.rank.work()


def _call_site() -> str:
    frame, lines = inspect.currentframe(), []
    while frame:
        lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return xxh3_64_hexdigest(repr(lines).encode())
