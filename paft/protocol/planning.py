"""Lays a round out: its members, their shares, and who stages the state."""

from collections.abc import Mapping

from paft.protocol import cadence, signals
from paft.protocol.messages import Keep, Kind, Plan, Settings, State, Vote
from paft.protocol.pace import Pace
from paft.protocol.recovery import Ending
from paft.protocol.roster import Roster
from paft.protocol.rounds import Round
from paft.protocol.shares import JOINER_COST, share_out, shrunk_count


class Planner:
    def __init__(self, epoch: int, roster: Roster) -> None:
        self._epoch, self._roster = epoch, roster
        self._cadence, self._pace = cadence.Cadence(), Pace()
        self._generation = 0
        self._group: tuple[int, ...] = ()

    def record(self, votes: Mapping[int, Vote]) -> dict[int, float]:
        """Learn from a committed step. Return the members that are newly slow, with ratios."""
        self._cadence.record(votes.values())
        return self._pace.record({life: vote.pace for life, vote in votes.items()})

    def open(
        self,
        last: Round,
        state: State,
        members: list[int],
        joiners: set[int],
        settings: Settings,
        config: signals.Configure,
        leader: int | None,
        closing: bool,
        now: float,
    ) -> Round:
        """The round after a commit, which admits whoever has been waiting."""
        roster = self._roster
        kind: Kind = "save" if last.kind == "check" else "check" if closing else "train"
        round_ = Round(last.number + 1, kind, state, now, dict.fromkeys(members, ()))
        round_.joiners = set(joiners)
        for life in joiners:
            roster.peers[life].admitted = now
        roster.round = round_
        room = settings.microbatches - len(members) if kind == "train" else len(roster.peers)
        self._admit(round_, [*sorted(roster.parked), *roster.newcomers()][:room], now)
        roster.parked = set()
        round_.capture = bool(round_.joiners) or config.min_replicas > 1
        round_.verify = kind == "check"
        if kind == "train":
            round_.count = settings.microbatches
            if settings.shrink:
                round_.count = shrunk_count(round_.count, len(round_.shares), config.replicas)
            if last.kind == "train":
                keep = self._cadence.keep(settings, state.step, now)
                round_.keepers = self._keepers(round_, keep, leader)
                round_.verify = bool(keep) or cadence.is_due(state.step, settings.verify_every)
        return round_

    def reinforce(self, round_: Round, now: float) -> None:
        """Admit joiners in the middle of a step. Members must have captured their state."""
        if waiting := self._roster.newcomers()[: round_.count - len(round_.shares)]:
            self._admit(round_, waiting, now)
            round_.void(now)

    def abandon(self, round_: Round, now: float) -> None:
        """Close the job at the state from which this step began."""
        round_.void(now)
        round_.shares = dict.fromkeys([*round_.shares, *sorted(self._roster.parked)], ())
        self._roster.parked = set()
        round_.kind, round_.verify, round_.keepers = "check", True, {}
        round_.count, round_.missing = 0, ()

    def issue(self, round_: Round, settings: Settings, leader: int | None) -> None:
        retry = round_.failed_at is not None
        if retry or tuple(round_.shares) != self._group:
            self._generation += 1
            self._group = tuple(round_.shares)
        round_.retries += retry
        if round_.kind == "train":
            self._share(round_, fill=not (settings.shrink and retry))
        elif round_.kind == "save":
            memory: Keep = "" if settings.snapshot_every == 0 else "memory"
            keep: Keep = "storage" if settings.checkpoint_every else memory
            round_.keepers = self._keepers(round_, keep, leader)
        round_.issue(self._epoch, self._generation, leader, exact=settings.exact)
        if round_.joiners:
            lives = list(round_.shares)
            donors = round_.plans[lives[0]].donors
            round_.donors = [self._roster.peers[lives[index]].replica for index in donors]

    def farewell(self, ending: Ending, *, leads: bool) -> Plan:
        self._generation += 1
        return Plan(
            self._epoch,
            self._generation,
            0,
            "finish",
            leads=leads,
            outcome=ending.outcome,
            text=ending.text,
        )

    def _admit(self, round_: Round, lives: list[int], now: float) -> None:
        for life in lives:
            round_.shares[life] = ()
            round_.joiners.add(life)
            self._roster.peers[life].admitted = now

    def _share(self, round_: Round, *, fill: bool) -> None:
        costs = {
            life: JOINER_COST if life in round_.joiners else self._pace.cost(life)
            for life in round_.shares
        }
        round_.shares = share_out(round_.count, costs, round_.shares, fill=fill)
        shared = {position for share in round_.shares.values() for position in share}
        round_.missing = tuple(sorted(set(range(round_.count)) - shared))

    def _keepers(self, round_: Round, keep: Keep, leader: int | None) -> dict[int, Keep]:
        if not keep:
            return {}
        hosts = {life: self._roster.peers[life].hosts for life in round_.intact}
        return cadence.keepers(keep, leader, hosts)
