"""Lays a round out: its members, their shares, and who stages the state."""

from collections.abc import Iterable, Mapping

from paft.protocol.course import Course
from paft.protocol.messages import JobSettings, Keep, Kind, State, Vote
from paft.protocol.roster import Roster
from paft.protocol.rounds import Round
from paft.protocol.rules import cadence
from paft.protocol.rules.shares import JOINER_COST, share_out, shrunk_count
from paft.protocol.rules.stragglers import StragglerDetector


class Planner:
    def __init__(self, epoch: int, course: Course, roster: Roster) -> None:
        self._epoch, self._course, self._roster = epoch, course, roster
        self._cadence, self._pace = cadence.Cadence(), StragglerDetector()
        self._unable: set[int] = set()  # to stage a state
        self._group: tuple[int, ...] = ()

    def record(self, votes: Mapping[int, Vote]) -> dict[int, float]:
        """Learn from a committed step. Return the members that are newly slow, with ratios."""
        self._cadence.record(votes.values())
        unable = {life for life, vote in votes.items() if vote.unstaged}
        self._roster.unstored |= bool(unable - self._unable) and len(unable) < len(votes)
        self._unable = unable
        return self._pace.record({life: vote.pace for life, vote in votes.items()})

    def open(
        self,
        last: Round,
        state: State,
        members: list[int],
        now: float,
        *,
        joiners: Iterable[int] = (),
        agreed: bool = False,
    ) -> None:
        """Begin the round after a commit, and admit whoever has been waiting."""
        roster, settings, config = self._roster, self._settings, self._course.config
        kind: Kind = "train"
        if self._course.closes_at(state.step):
            kind = "save" if last.kind == "check" else "check"
        round_ = Round(last.number + 1, kind, state, now, dict.fromkeys(members, ()), agreed=agreed)
        roster.round = round_
        waiting = [*sorted(roster.parked), *roster.newcomers()]
        room = settings.microbatches - len(members) if kind == "train" else len(waiting)
        self._admit(round_, [*joiners, *waiting[:room]], now)
        roster.parked = set()
        round_.capture = bool(round_.joiners) or config.min_replicas > 1
        round_.verify = kind == "check"
        if kind != "train":
            return
        round_.count = settings.microbatches
        if settings.shrink:
            present = max(len(round_.shares), config.min_replicas)
            round_.count = shrunk_count(round_.count, present, config.replicas)
        if last.kind == "train":
            keep = self._cadence.keep(settings, state.step, now)
            keep, roster.unstored = "storage" if roster.unstored else keep, False
            round_.keepers = self._keepers(round_, keep)
            round_.verify = bool(keep) or cadence.is_due(state.step, settings.verify_every)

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

    def issue(self, round_: Round) -> None:
        course, settings = self._course, self._settings
        retry = round_.failed_at is not None
        if retry or tuple(round_.shares) != self._group:
            course.generation += 1
            self._group = tuple(round_.shares)
        round_.retries += retry
        if round_.kind == "train":
            self._share(round_, fill=not (settings.shrink and retry))
        elif round_.kind == "save":
            round_.keepers = self._keepers(round_, settings.last_keep)
            round_.outcome = course.ending.outcome if course.ending else "done"
        round_.issue(self._epoch, course.generation, course.leader, exact=settings.exact)
        donors = round_.plans[self._group[0]].donors
        round_.donors = [self._roster.peers[self._group[index]].replica for index in donors]

    @property
    def _settings(self) -> JobSettings:
        assert self._course.settings
        return self._course.settings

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

    def _keepers(self, round_: Round, keep: Keep) -> dict[int, Keep]:
        if not keep:
            return {}
        able = [life for life in round_.intact if life not in self._unable] or round_.intact
        hosts = {life: self._roster.peers[life].hosts for life in able}
        return cadence.keepers(keep, self._course.leader, hosts)
