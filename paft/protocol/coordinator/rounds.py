"""One round of the protocol, from its first plan to its commit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from paft.events import Healed, Outcome
from paft.protocol.history import Keep, State
from paft.protocol.plans import Kind, Plan, TrainPlan
from paft.protocol.rules.shares import Shares
from paft.protocol.votes import Vote

V = TypeVar("V")


@dataclass
class Round:
    number: int
    kind: Kind
    state: State | None
    opened: float
    shares: Shares  # its keys are the members, in the group's order
    count: int = 0
    missing: tuple[int, ...] = ()
    joiners: dict[int, float] = field(default_factory=dict)  # since when they lack ``state``
    unchecked: set[int] = field(default_factory=set)  # as in ``Status``
    savers: dict[int, Keep] = field(default_factory=dict)
    writers: tuple[int, ...] = ()  # of all sync groups; some may have gone
    verify: bool = False
    capture: bool = False
    agreed: bool = False
    rollback: bool = False
    audit: bool = False
    cleared: bool = False  # as in this generation's plans
    lists: bool = False
    last: bool = False
    outcome: Outcome = "done"  # of a job that is closing
    votes: dict[int, Vote] = field(default_factory=dict)
    plans: dict[int, Plan] = field(default_factory=dict)  # empty: a new generation is due
    # For the log:
    healed: set[int] = field(default_factory=set)
    donors: dict[int, list[int]] = field(default_factory=dict)  # replicas, by joiner
    retries: int = 0
    failed_at: float | None = None

    @property
    def step(self) -> int:
        """The step under way, or the last one while the job closes."""
        step = self.state.step if self.state else 0
        return step + 1 if self.kind == "train" else step

    @property
    def pending(self) -> list[int]:
        """Joiners. One that has healed cannot carry the job's training until it is checked."""
        unchecked = self.unchecked if self.kind == "train" else ()
        return [life for life in self.shares if life in self.joiners or life in unchecked]

    @property
    def intact(self) -> list[int]:
        pending = set(self.pending)
        return [life for life in self.shares if life not in pending]

    @property
    def voted(self) -> bool:
        """A majority would not do. Each member applies the sum that it holds, so each needs it."""
        return bool(self.shares) and len(self.votes) == len(self.shares)

    def vote(self, life: int, vote: Vote) -> None:
        self.votes[life] = vote

    def votes_of(self, kind: type[V]) -> dict[int, V]:
        return {life: vote for life, vote in self.votes.items() if isinstance(vote, kind)}

    def note_check(self, life: int, *, unchecked: bool) -> None:
        if unchecked:
            self.unchecked.add(life)
        else:
            self.unchecked.discard(life)

    def heal(self, life: int, replica: int, now: float) -> Healed:
        assert self.state
        self.healed.add(life)
        donors = self.donors.get(life, [])
        return Healed(replica, life, self.state.step, donors, now - self.joiners.pop(life))

    def admit(self, lives: list[int], now: float, *, is_retry: bool) -> None:
        """In the middle of a step. Members must have captured their state."""
        for life in lives:
            self.shares[life], self.joiners[life] = (), now
            self.plans, self.votes = {}, {}
            if is_retry:
                self.void(now)

    def release(self, life: int) -> None:
        """Its part is done, so this is no loss to the step."""
        del self.shares[life]

    def void(self, now: float) -> None:
        """End this generation. Its votes count no more, as the next group sums anew."""
        self.plans, self.votes = {}, {}
        if self.failed_at is None:
            self.failed_at = now

    def remove(self, life: int, now: float) -> None:
        del self.shares[life]
        self.joiners.pop(life, None)
        self.votes.pop(life, None)
        if self.kind == "restore":
            self.plans.pop(life, None)  # it needs no group, so the others just go on
        else:
            self.void(now)

    def replay(self, positions: Mapping[int, list[int]], *, cleared: bool) -> None:
        """Have members compute these as well, and all vote again. The group and its sum stay."""
        self.plans = {
            life: replace(
                plan,
                attempt=plan.attempt + 1,
                replays=(*plan.replays, *positions.get(life, ())),
                cleared=cleared,
            )
            for life, plan in self.plans.items()
            if isinstance(plan, TrainPlan)
        }
        self.votes, self.cleared = {}, cleared

    def make_last(self, now: float) -> None:
        self.void(now)
        self.last = True

    def turn_into(self, kind: Kind, stopped: list[int], now: float, *, lists: bool) -> None:
        self.void(now)
        self.shares = dict.fromkeys([*self.shares, *stopped], ())
        self.kind, self.savers, self.count, self.missing = kind, {}, 0, ()
        self.verify, self.audit, self.lists = kind == "check", False, lists and kind == "check"

    def share(self, shares: Shares) -> None:
        self.shares = shares
        self.missing = tuple(sorted(set(range(self.count)).difference(*shares.values())))

    def close(self, savers: dict[int, Keep], writers: tuple[int, ...], outcome: Outcome) -> None:
        self.savers, self.writers, self.outcome = savers, writers, outcome

    def issue(self, plans: dict[int, Plan], donors: dict[int, list[int]]) -> None:
        self.plans, self.cleared = plans, False
        self.donors |= donors
        if self.failed_at is not None:
            self.retries += 1
