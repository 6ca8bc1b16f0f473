"""What the coordinator tells each member to do. Each kind of round has a plan type.

A job restores, trains, checks that its last state agrees, saves it, and finishes. There is no
message for a commit: a plan with the next ``number`` says that the round before has committed.
So a member cannot miss a commit and yet take part in what follows it.
"""

from typing import ClassVar, Literal

from msgspec import Struct

from paft.events import Outcome
from paft.protocol.history import Keep, Rollback, State

PlanId = tuple[int, int, int, int]  # epoch, generation, number, attempt
Kind = Literal["restore", "train", "merge", "check", "save"]


class Sites(Struct, frozen=True, omit_defaults=True):
    """Where the members are. Those of one site have quick links, and may be lost together."""

    own: int = 0
    members: tuple[int, ...] = ()  # each one's site, unless all are in one
    count: int = 1  # of the whole job, present or not
    independent: bool = False  # each site is a sync group, with a state of its own
    folder: str = ""  # in which this member's sync group keeps that state
    held: int = 0  # a step that every sync group has stored


class _Plan(Struct, frozen=True, tag=True, omit_defaults=True):
    epoch: int
    generation: int
    number: int
    job: int  # which of the script's jobs

    @property
    def id(self) -> PlanId:
        return self.epoch, self.generation, self.number, 0

    @property
    def step(self) -> int:
        """The step under way, or the last one while the job closes."""
        return 0

    def commits(self, last: "Plan") -> bool:
        return self.number == last.number + 1


class RestorePlan(_Plan, frozen=True):
    """Load the newest state that can be found. Members do not talk to each other for this."""

    index: int = 0
    size: int = 1
    sites: Sites = Sites()
    rollback: bool = False  # this launch has trained before
    rollbacks: tuple[Rollback, ...] = ()  # which say what no longer counts
    limit: tuple[int, int] | None = None  # the serial and step of the newest state to take
    launched: int = 0  # the serial of this launch's first branch


class Heal(Struct, frozen=True, array_like=True):
    """By the members' places in the group."""

    joiners: tuple[int, ...] = ()  # all of the round's
    donors: tuple[int, ...] = ()  # of the transfer that this member has a part in
    takers: tuple[int, ...] = ()  # the joiners of that transfer


class GroupPlan(_Plan, frozen=True):
    """A round that a group of members begins from one committed state."""

    kind: ClassVar[Kind]
    state: State
    index: int = 0  # this member's place in the group
    size: int = 1
    sites: Sites = Sites()
    leads: bool = False
    heal: Heal = Heal()
    capture: bool = False  # hold the state at the step boundary, for joiners that may come
    verify: bool = False  # vote with a digest of ``state``
    agreed: bool = False  # the digests of the round before agreed
    keep: Keep = ""  # stage ``state``
    writers: tuple[int, ...] = ()  # the lives that share checkpoints, of which the first publishes
    life: int = 0  # this member's, if there are such
    owed: tuple[Rollback, ...] = ()  # asked for and undecided: noted in storage before the vote

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def heals(self) -> bool:
        return self.index in self.heal.joiners

    @property
    def sync_group(self) -> list[int]:
        """The members that share this one's state."""
        if not (self.sites.independent and self.sites.members):
            return list(range(self.size))
        return [at for at, site in enumerate(self.sites.members) if site == self.sites.own]


class TrainPlan(GroupPlan, frozen=True):
    """Compute a share of the next step's microbatches, and sum the gradients."""

    kind: ClassVar[Kind] = "train"
    count: int = 0  # microbatches in the step
    share: tuple[int, ...] = ()  # positions in the step, in the order to compute them
    shares: tuple[tuple[int, ...], ...] = ()  # everyone's, for an exact sum
    missing: tuple[int, ...] = ()  # positions that a shrunk step leaves to the next
    first: int = 0  # the member with the lowest position, whose buffers are adopted
    last: bool = False  # a member that has offered to stop takes this step first
    # To check a recovery:
    replay: tuple[int, int] | None = None  # a witness, and a position whose gradient must be its
    opening: bool = False  # this is the launch's first step
    # For audits:
    audit: bool = False  # vote with digests of the gradients
    attempt: int = 0  # rises, in the same group, while there is more to replay
    replays: tuple[int, ...] = ()  # positions, of all attempts
    cleared: bool = False  # the gradients have passed, so the votes for this attempt commit them

    @property
    def id(self) -> PlanId:
        return self.epoch, self.generation, self.number, self.attempt

    @property
    def step(self) -> int:
        return self.state.step + 1

    @property
    def computed(self) -> tuple[int, ...]:
        """The microbatches that count in this step."""
        positions = (at for at in range(self.count) if at not in self.missing)
        return tuple(map(self.state.start.microbatch, positions))


class MergePlan(GroupPlan, frozen=True):
    """Bring the states of several sync groups together. It takes effect at its commit."""

    kind: ClassVar[Kind] = "merge"


class CheckPlan(GroupPlan, frozen=True):
    """Compare digests, before the job ends or goes back."""

    kind: ClassVar[Kind] = "check"
    lists: bool = False  # vote with the steps that are kept


class SavePlan(GroupPlan, frozen=True):
    """Keep the state, and vote once that is done."""

    kind: ClassVar[Kind] = "save"
    outcome: Outcome = "done"


class FinishPlan(_Plan, frozen=True):
    """Leave the loop. It has no vote."""

    leads: bool = False
    outcome: Outcome = "done"
    text: str = ""
    recall: int | None = None  # the job ended at this step, and a later one is under way


Plan = RestorePlan | TrainPlan | MergePlan | CheckPlan | SavePlan | FinishPlan
