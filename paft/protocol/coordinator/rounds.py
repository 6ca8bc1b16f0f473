"""One round of the protocol, from its first plan to its commit."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paft.events import Healed, Outcome
from paft.protocol.messages import Keep, Kind, Plan, State, Vote
from paft.protocol.rules.shares import Shares

MAX_DONORS = 4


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
    savers: dict[int, Keep] = field(default_factory=dict)
    verify: bool = False
    capture: bool = False
    agreed: bool = False
    rollback: bool = False
    outcome: Outcome = "done"  # of a job that is closing
    votes: dict[int, Vote] = field(default_factory=dict)
    plans: dict[int, Plan] = field(default_factory=dict)  # empty: a new generation is due
    # For the log:
    healed: set[int] = field(default_factory=set)
    donors: list[int] = field(default_factory=list)
    retries: int = 0
    failed_at: float | None = None

    @property
    def step(self) -> int:
        """The step under way, or the last one while the job closes."""
        return (self.state.step if self.state else 0) + (self.kind == "train")

    @property
    def intact(self) -> list[int]:
        return [life for life in self.shares if life not in self.joiners]

    @property
    def voted(self) -> bool:
        return bool(self.shares) and len(self.votes) == len(self.shares)

    def vote(self, life: int, vote: Vote) -> None:
        self.votes[life] = vote

    def heal(self, life: int, replica: int, now: float) -> Healed:
        assert self.state
        self.healed.add(life)
        return Healed(replica, life, self.state.step, self.donors, now - self.joiners.pop(life))

    def admit(self, lives: list[int], now: float) -> None:
        """In the middle of a step. Members must have captured their state."""
        for life in lives:
            self.shares[life], self.joiners[life] = (), now
            self.void(now)

    def release(self, life: int) -> None:
        """Its part is done, so this is no loss to the step."""
        del self.shares[life]

    def void(self, now: float) -> None:
        """End this generation. Its votes count no more."""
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

    def turn_into_check(self, stopped: list[int], now: float) -> None:
        self.void(now)
        self.shares = dict.fromkeys([*self.shares, *stopped], ())
        self.kind, self.verify, self.savers, self.count, self.missing = "check", True, {}, 0, ()

    def share(self, shares: Shares) -> None:
        self.shares = shares
        self.missing = tuple(sorted(set(range(self.count)).difference(*shares.values())))

    def close(self, savers: dict[int, Keep], outcome: Outcome) -> None:
        self.savers, self.outcome = savers, outcome

    def issue(
        self,
        epoch: int,
        generation: int,
        leader: int | None,
        replicas: Mapping[int, int],
        *,
        exact: bool,
        job: int,
    ) -> None:
        """Write each member's plan. Only an exact one grows with the number of members."""
        shares = tuple(self.shares.values())
        joiners = tuple(i for i, life in enumerate(self.shares) if life in self.joiners)
        donors = tuple(i for i, life in enumerate(self.shares) if life not in self.joiners)
        donors = donors[-MAX_DONORS:] if joiners else ()
        first = min(range(len(shares)), key=lambda i: min(shares[i], default=self.count), default=0)
        self.donors = [replicas[life] for life in self.intact[-MAX_DONORS:] if joiners]
        self.retries += self.failed_at is not None
        self.plans = {
            life: Plan(
                epoch,
                generation,
                self.number,
                self.kind,
                self.state,
                index=index,
                size=len(shares),
                share=shares[index],
                shares=shares if exact and self.kind == "train" else (),
                count=self.count,
                missing=self.missing,
                first=first,
                donors=donors,
                joiners=joiners,
                capture=self.capture,
                verify=self.verify,
                keep=self.savers.get(life, ""),
                agreed=self.agreed,
                leads=life == leader,
                rollback=self.rollback,
                outcome=self.outcome,
                job=job,
            )
            for index, life in enumerate(self.shares)
        }
