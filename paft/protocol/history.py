"""Points of a job's committed history, and the decisions that take it back to one."""

from typing import Literal

from msgspec import Struct

StateId = tuple[str, int]  # branch, step
Keep = Literal["", "memory", "storage"]  # where a state is kept, if anywhere


class Cursor(Struct, frozen=True, array_like=True):
    """The data position: the next step takes ``orphans`` first, then counts on from ``fresh``."""

    fresh: int = 0
    orphans: tuple[int, ...] = ()

    def microbatch(self, position: int) -> int:
        """The job-wide index of the microbatch at a position of the next step."""
        waiting = len(self.orphans)
        return self.orphans[position] if position < waiting else self.fresh + position - waiting

    def after(self, count: int, missing: tuple[int, ...] = ()) -> "Cursor":
        """The position after a step of ``count``, in which ``missing`` were not computed."""
        orphans = tuple(map(self.microbatch, missing)) + self.orphans[count:]
        return Cursor(self.fresh + max(0, count - len(self.orphans)), orphans)


class BranchInfo(Struct, frozen=True, array_like=True):
    name: str
    serial: int
    parent: str | None
    parent_step: int


class Rollback(Struct, frozen=True, array_like=True):
    """A decision to go back. Of the branches before ``serial``, nothing after ``step`` counts."""

    serial: int
    step: int
    skip: int | None  # microbatches left out after that step; None repeats the same history


def start_after(step: int, cursor: Cursor, rollbacks: tuple[Rollback, ...]) -> Cursor:
    """Where the next step's data begins. A rollback takes back the skips at and after its step."""
    for each in reversed(rollbacks):
        if each.skip is not None and each.step <= step:
            skip = each.skip if each.step == step else 0
            return Cursor(cursor.fresh + skip, cursor.orphans)
    return cursor


class State(Struct, frozen=True, array_like=True):
    """A point of the committed history."""

    branch: BranchInfo
    step: int
    cursor: Cursor  # after this step, before any skip
    rollbacks: tuple[Rollback, ...] = ()

    @property
    def id(self) -> StateId:
        return self.branch.name, self.step

    @property
    def start(self) -> Cursor:
        return start_after(self.step, self.cursor, self.rollbacks)

    @property
    def is_new(self) -> bool:
        """Whether a step of this branch has made it."""
        return self.step > self.branch.parent_step

    def after(self, count: int, missing: tuple[int, ...] = ()) -> "State":
        return State(self.branch, self.step + 1, self.start.after(count, missing), self.rollbacks)


class Request(Struct, frozen=True):
    """For a rollback."""

    by: Literal["script", "operator", "audit"]
    name: str  # the operator's own for it, or the branch on which it was made
    step: int
    skip: int = 0  # steps' worth
    decided: bool = False  # ``step`` is final, and the new branch is yet to be stored
    microbatches: int = 0  # that ``skip`` comes to, if steps differ in size
