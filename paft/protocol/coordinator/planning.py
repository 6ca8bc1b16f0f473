"""Lays a round out: its members, their shares, and who stages the state."""

from collections.abc import Collection, Mapping

from paft import events
from paft.protocol.coordinator import issuing
from paft.protocol.coordinator.audits import Audits
from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState, Send
from paft.protocol.history import Keep, State
from paft.protocol.plans import Kind
from paft.protocol.rules import cadence, writers
from paft.protocol.rules.shares import JOINER_COST, Shares, share_out, shrunk_count
from paft.protocol.rules.sites import grouped
from paft.protocol.rules.stragglers import StragglerDetector
from paft.protocol.settings import JobSettings
from paft.protocol.votes import TrainVote


class Planner:
    def __init__(self, state: CoordinatorState, audits: Audits) -> None:
        self._state, self._audits = state, audits
        self._cadence, self._stragglers = cadence.Cadence(), StragglerDetector()
        self._unable: set[int] = set()  # to stage a state
        self._group: tuple[int, ...] = ()
        self._large = False  # the state is worth the help of other replicas in storing it

    def record(self, round_: Round, now: float) -> dict[int, float]:
        """Learn from a committed step. Return the members that are newly slow, with ratios."""
        votes = round_.votes_of(TrainVote)
        self._cadence.record(votes.values(), seconds := now - round_.opened)
        if steps := self._cadence.steps_at_risk(self._settings, seconds):
            self._state.emit(events.AtRisk(round_.step, steps, steps * seconds))
        unable = {life for life, vote in votes.items() if vote.unstaged}
        if unable - self._unable and len(unable) < len(votes):
            self._state.store_again()
        self._unable = unable
        self._large = any(vote.nbytes >= writers.LEAST_BYTES for vote in votes.values())
        paces = {life: vote.pace for life, vote in votes.items()}
        return self._stragglers.record(paces) if all(paces.values()) else {}  # some had no batch

    def next_round(
        self,
        last: Round,
        start: State,
        now: float,
        *,
        joiners: Collection[int] = (),
        agreed: bool = False,
        room: int | None = None,
    ) -> Round:
        """The round after a commit, with whoever has been waiting."""
        state, settings, config = self._state, self._settings, self._state.config
        kind, newcomers = self._kind(last.kind, start), state.newcomers()
        stopped, moved_on = sorted(state.stopped), start != last.state
        if newcomers:
            intact = [life for life in last.shares if life not in joiners]
            out = state.groups.stranded(kind, start, intact, newcomers)
            newcomers = [life for life in newcomers if life not in out]
        waiting = [*(stopped if moved_on else ()), *newcomers]
        places = settings.most - len(last.shares) if kind == "train" else len(waiting)
        admitted = dict.fromkeys([*joiners, *waiting[:places]], now)
        members: Shares = dict.fromkeys(
            [*last.shares, *(() if moved_on else stopped), *admitted], ()
        )
        count = min(settings.most, room or settings.microbatches) if kind == "train" else 0
        if settings.shrink:
            count = shrunk_count(count, max(len(members), config.min_replicas), config.replicas)
        keep: Keep = ""
        if stepped := kind == "train" and start.is_new:
            keep = self._cadence.keep(settings, start.step, now)
            keep = "storage" if state.unstored else keep
        due = bool(keep) or (stepped and cadence.is_due(start.step, settings.verify_every))
        unchecked = {life for life in members if state.peers[life].status.unchecked}
        # A schedule that a joiner lacks shows only in its state, after its first update.
        due |= stepped and bool(admitted or unchecked or last.healed)
        final = state.is_closing(start.step + 1)
        audit = kind == "train" and self._audits.is_due(start, last=final, joiners=bool(admitted))
        may_map = kind == "train" and (state.maps.before_batches or last.kind == "restore")
        savers, sharing = self._savers(
            [k for k in members if k not in admitted], keep, last.writers
        )
        return Round(
            last.number + 1,
            kind,
            start,
            now,
            members,
            count=count,
            joiners=admitted,
            unchecked=unchecked,
            savers=savers,
            writers=sharing,
            verify=kind == "check" or due or audit,
            capture=bool(admitted) or config.min_replicas > 1 or (may_map and config.replicas > 1),
            agreed=agreed,
            audit=audit,
            lists=kind == "check" and bool(state.requests),
        )

    def issue(self, round_: Round) -> None:
        state, settings = self._state, self._settings
        retry = round_.failed_at is not None
        if retry or tuple(round_.shares) != self._group:
            state.next_generation()
            self._group = tuple(round_.shares)
        if round_.kind == "train":
            shares = self._share_out(round_, retry=retry)
            round_.share({life: shares[life] for life in round_.shares})
        elif round_.kind == "save":
            outcome = state.ending.outcome if state.ending else "done"
            # Without a checkpoint_dir, the members store it in the run directory.
            cut_short = outcome != "done" and state.is_closing(round_.step)
            keep: Keep = "storage" if cut_short else settings.last_keep
            savers = self._savers(round_.intact, keep, round_.writers, closing=True)
            round_.close(*savers, outcome if state.is_closing(round_.step) else "preempted")
        round_.issue(*issuing.plans(state, round_))
        state.emit(*(Send(life, plan) for life, plan in round_.plans.items()))

    @property
    def _settings(self) -> JobSettings:
        assert self._state.settings
        return self._state.settings

    def _kind(self, last: Kind, start: State) -> Kind:
        state, ending = self._state, self._state.ending
        closing = state.is_closing(start.step)
        is_last = closing and (not ending or ending.outcome == "done")
        if last in ("restore", "train") and state.groups.must_merge(start.step, is_last=is_last):
            return "merge"
        if state.requests:
            return "save" if state.requests[0].decided else "check"
        if closing:
            return "save" if last == "check" else "check"
        return "train"

    def _share_out(self, round_: Round, *, retry: bool) -> Shares:
        """A site's members get neighbouring positions, so that few subtrees cross."""
        groups = self._state.groups
        costs = {
            life: JOINER_COST if life in round_.joiners else self._stragglers.cost(life)
            for members in grouped(round_.shares, groups.sites(round_.shares)).values()
            for life in members
        }
        if shares := groups.share_out(round_, costs, calm=not (retry or round_.joiners)):
            return shares
        fill = not (self._settings.shrink and retry)
        return share_out(round_.count, costs, round_.shares, fill=fill)

    def _savers(
        self, intact: list[int], keep: Keep, earlier: tuple[int, ...], *, closing: bool = False
    ) -> tuple[dict[int, Keep], tuple[int, ...]]:
        """Who stages the state, and who shares the writing of checkpoints from now on."""
        if not keep:
            return {}, earlier
        state, savers, sharing = self._state, dict[int, Keep](), list[int]()
        for group in state.groups.split(intact):
            able = [life for life in group if life not in self._unable] or group
            if closing:  # of those that broke out, only the leader staged its state in time
                whole = {state.leader, *state.in_loop(able)}
                able = [life for life in able if life in whole] or able[:1]
            hosts = {life: state.peers[life].hosts for life in able}
            sites = state.groups.sites(able)
            team = self._team(earlier, hosts, sites)
            if team and closing and any(state.peers[life].status.left for life in group):
                team = (state.leader if state.leader in hosts else team[0],)
            sharing += team
            savers |= self._stagers(keep, team, hosts, sites)
        return savers, tuple(sharing)

    def _team(
        self, earlier: tuple[int, ...], hosts: writers.Hosts, sites: Mapping[int, int]
    ) -> tuple[int, ...]:
        shares = self._settings.checkpoint_every and (self._large or earlier)
        return writers.choose(earlier, self._state.leader, hosts, sites) if shares else ()

    def _stagers(
        self, keep: Keep, team: tuple[int, ...], hosts: writers.Hosts, sites: Mapping[int, int]
    ) -> dict[int, Keep]:
        if len(team) > 1 and keep == "storage":
            return dict.fromkeys(team, keep)
        hosts = {life: hosts[life] for life in team} if len(team) > 1 else hosts
        # Without snapshots, as without a launcher, a second has nowhere to keep the state.
        most = 1 if self._settings.snapshot_every == 0 else 2
        return writers.savers(keep, team[0] if team else self._state.leader, hosts, sites, most)
