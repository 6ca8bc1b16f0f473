"""Lays a round out: its members, their shares, and who stages the state."""

from collections.abc import Iterable, Mapping

from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Send
from paft.protocol.messages import JobSettings, Keep, Kind, State, Vote
from paft.protocol.rules import cadence
from paft.protocol.rules.shares import JOINER_COST, Shares, share_out, shrunk_count
from paft.protocol.rules.stragglers import StragglerDetector


class Planner:
    def __init__(self, state: CoordinatorState) -> None:
        self._state = state
        self._cadence, self._stragglers = cadence.Cadence(), StragglerDetector()
        self._unable: set[int] = set()  # to stage a state
        self._group: tuple[int, ...] = ()

    def record(self, votes: Mapping[int, Vote]) -> dict[int, float]:
        """Learn from a committed step. Return the members that are newly slow, with ratios."""
        self._cadence.record(votes.values())
        unable = {life for life, vote in votes.items() if vote.unstaged}
        if unable - self._unable and len(unable) < len(votes):
            self._state.store_again()
        self._unable = unable
        paces = {life: vote.pace for life, vote in votes.items()}
        return self._stragglers.record(paces) if all(paces.values()) else {}  # some had no batch

    def next_round(
        self,
        last: Round,
        start: State,
        now: float,
        *,
        joiners: Iterable[int] = (),
        agreed: bool = False,
        room: int | None = None,
    ) -> Round:
        """The round after a commit, with whoever has been waiting."""
        state, settings, config = self._state, self._settings, self._state.config
        kind: Kind = "train"
        if start.step >= settings.steps or (state.ending and start.step >= state.ending.step):
            kind = "save" if last.kind == "check" else "check"
        stopped, moved_on = sorted(state.stopped), start != last.state
        waiting = [*(stopped if moved_on else ()), *state.newcomers()]
        places = settings.microbatches - len(last.shares) if kind == "train" else len(waiting)
        admitted = dict.fromkeys([*joiners, *waiting[:places]], now)
        members: Shares = dict.fromkeys(
            [*last.shares, *(() if moved_on else stopped), *admitted], ()
        )
        count = min(settings.microbatches, room or settings.microbatches) if kind == "train" else 0
        if settings.shrink:
            count = shrunk_count(count, max(len(members), config.min_replicas), config.replicas)
        keep: Keep = ""
        if stepped := kind == last.kind == "train":
            keep = self._cadence.keep(settings, start.step, now)
            keep = "storage" if state.unstored else keep
        due = bool(keep) or (stepped and cadence.is_due(start.step, settings.verify_every))
        return Round(
            last.number + 1,
            kind,
            start,
            now,
            members,
            count=count,
            joiners=admitted,
            savers=self._savers([life for life in members if life not in admitted], keep),
            verify=kind == "check" or due,
            capture=bool(admitted) or config.min_replicas > 1,
            agreed=agreed,
        )

    def issue(self, round_: Round) -> None:
        state, settings = self._state, self._settings
        retry = round_.failed_at is not None
        if retry or tuple(round_.shares) != self._group:
            state.next_generation()
            self._group = tuple(round_.shares)
        if round_.kind == "train":
            costs = {
                life: JOINER_COST if life in round_.joiners else self._stragglers.cost(life)
                for life in round_.shares
            }
            fill = not (settings.shrink and retry)
            round_.share(share_out(round_.count, costs, round_.shares, fill=fill))
        elif round_.kind == "save":
            savers = self._savers(round_.intact, settings.last_keep)
            round_.close(savers, state.ending.outcome if state.ending else "done")
        replicas = state.replicas(round_.shares)
        generation, exact = state.generation, settings.exact
        round_.issue(state.epoch, generation, state.leader, replicas, exact=exact, job=state.job)
        state.emit(*(Send(life, plan) for life, plan in round_.plans.items()))

    @property
    def _settings(self) -> JobSettings:
        assert self._state.settings
        return self._state.settings

    def _savers(self, intact: list[int], keep: Keep) -> dict[int, Keep]:
        if not keep:
            return {}
        able = [life for life in intact if life not in self._unable] or intact
        hosts = {life: self._state.peers[life].hosts for life in able}
        savers = cadence.savers(keep, self._state.leader, hosts)
        # Without snapshots, as without a launcher, a second replica has nowhere to keep the state.
        return dict([*savers.items()][:1]) if self._settings.snapshot_every == 0 else savers
