"""Keeps a copy of every rank's snapshot on another host, unless a second replica does so.

A lost host costs the steps since the newest state that *all* ranks still have. So one state, the
*anchor*, is pinned on every rank's host and on its neighbour, and is let go only when the next, the
*target*, is in both places for every rank. No host holds more than these two. A round goes thus:

1. Hosts are given a *mark*. Each rank pins its oldest snapshot from there on, and names it.
2. If all name the same, that is the target. Otherwise the next mark lies further ahead.
3. Neighbours fetch the target. Once every rank's has two holders, it is the anchor.

Nothing here is stored. Hosts repeat what they were told to keep, and a new coordinator goes on from
the latest of that.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from paft import events
from paft.fleet.exposure import Exposure
from paft.fleet.messages import CopyOrders, Fetch, HostReport, Keeping, StateName, Stock, Stocks
from paft.fleet.records import Life
from paft.fleet.state import ClusterState
from paft.fleet.topology.neighbours import Place, pair_off
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.timing import COPIES_AFTER, COPY_PAUSES, HOST_SILENCE, LOOK_PER_RANK

_FEW_RANKS = 64  # For so many, a look takes no time worth spacing out.
_LONGEST_LEAD = 1 << 10  # steps


@dataclass
class _View:
    """What the audible hosts have, and where the replica runs whose snapshots are copied."""

    reports: dict[int, Stocks]
    places: dict[int, Place]
    stocks: dict[tuple[int, int], dict[int, Stock]]  # by job and rank, and then by host
    homes: list[int]  # by rank; none if no replica runs

    def holders(self, job: int, rank: int, name: StateName) -> list[int]:
        return [host for host, stock in self.stocks[job, rank].items() if name in stock.held]

    def machines(self, hosts: list[int]) -> set[str]:
        return {self.places[host].machine for host in hosts}


class Copies:
    def __init__(self, state: ClusterState, epoch: int) -> None:
        self._state, self._epoch, self._count = state, epoch, 0
        self._ranks = range(state.settings.layout.replica_size)
        self._exposure, self._job = Exposure(state), ProtocolRecord()
        self._keeping: dict[int, Keeping] = {}  # by job
        self._next_life = 0  # as it was when the orders were made
        self._heard: dict[int, Stocks | None] = {}
        self.orders: dict[int, CopyOrders] = {}  # by host
        self.has_news, self._looked, self._lead = True, float("-inf"), 0
        self._doubled = self._standby = float("-inf")  # when last
        self._rests_until, self._pause = 0.0, COPY_PAUSES[0]

    @property
    def awaits_hosts(self) -> bool:
        """A replica that started now might not learn of the host that has its shard."""
        state = self._state
        if state.lives or not state.record.began or (self.orders and not self._keeping):
            return False
        return not all(host.report for host in state.audible().values())

    def follow(self, job: ProtocolRecord) -> None:
        self.has_news |= (job.job, job.rollbacks) != (self._job.job, self._job.rollbacks)
        self._job = job

    def hear(self, report: HostReport) -> None:
        if report.stocks != self._heard.get(report.host):
            self._heard[report.host], self.has_news = report.stocks, True

    def hear_standby(self) -> None:
        self._standby = self._state.now

    def notice(self, event: events.AnyEvent) -> None:
        self._exposure.notice(event)

    def replaces(self, life: Life) -> bool:
        """Whether to give up a life with a silent host: it can start again from the copies at once,
        and it has been awaited for as long as the steps that this repeats would take."""
        state, job = self._state, self._job.job
        silent = [host for host in state.reports[life.number].hosts if state.hosts[host].silent]
        anchor = self._keeping.get(job, Keeping()).anchor
        if state.record.preempting:  # Nobody would start again, so only this life can store a step.
            return False
        if not (silent and anchor and self._is_whole(view := self._view(), job, anchor)):
            return False
        own = (stock.newest for rank in self._ranks for stock in view.stocks[job, rank].values())
        behind = max(filter(None, own), default=anchor)[2] - anchor[2]
        if any(state.now - state.hosts[h].heard < self._exposure.seconds(behind) for h in silent):
            return False
        slots = (slot for host in view.reports for slot in state.settings.slots_of(host))
        free = sum(state.fleet.state(slot) in ("spare", "reserve") for slot in slots)
        needed = sum(len(state.reports[life.number].hosts[host]) for host in silent)
        return free >= needed or state.now - self._standby < HOST_SILENCE

    def advance(self, *, due: bool) -> list[int]:
        """Return the hosts whose orders have changed. A new life's come with its assignment."""
        state, size = self._state, max(len(self._ranks), len(self._state.hosts))
        soonest = self._looked + (size * LOOK_PER_RANK if size > _FEW_RANKS else 0)
        is_due = due and state.now >= soonest
        if state.record.exit_status or not (is_due or state.record.next_life != self._next_life):
            return []
        self.has_news, self._looked = False, state.now
        if not all(host.report for host in state.audible().values()):
            return []  # What they have been told stands.
        before, self.orders, self._next_life = self.orders, self._decide(), state.record.next_life
        return [host for host, orders in self.orders.items() if orders != before.get(host)]

    def _decide(self) -> dict[int, CopyOrders]:
        state, life = self._state, self._life()
        if not self._count:
            self._adopt()
        if life and (twins := list(self._twins(life))):
            self._doubled = state.now
            if life.contributed and any(twin.contributed for twin in twins):
                self._keeping, self._count = {}, self._count + 1
                self._exposure.end()
        if not self._keeping and state.now - self._doubled < COPIES_AFTER:
            # Replicas that have each lost a host hold a whole state between them.
            if life and not life.contributed and len(state.reports[life.number].hosts) > 1:
                return self._orders(self._view(), {})
            return dict.fromkeys(state.audible(), CopyOrders())
        view = self._view()
        neighbours = pair_off(view.places)
        # A replica that is starting may be reading any state, so none is let go until it trains.
        if life and life.contributed and all(state.hosts[home].audible for home in view.homes):
            paired = all(home in neighbours for home in view.homes)
            for job in {job for job, _ in view.stocks}:
                self._turn(view, job, paired=paired)
            anchor = self._keeping.get(self._job.job, Keeping()).anchor
            self._exposure.review(self._job.settings, anchor and anchor[2], paired=paired)
        return self._orders(view, neighbours)

    def _adopt(self) -> None:
        """Go on from the latest that any host was told, in an earlier launch too."""
        heard = filter(None, map(self._heard.get, self._state.audible()))
        told = sorted((each for at in heard for each in at.keeping.items()), key=lambda x: x[1].id)
        self._keeping = dict(told)
        self._epoch = max([self._epoch, *(each.id[0] + 1 for _, each in told)])

    def _life(self) -> Life | None:
        """That takes the snapshots."""
        reports, lives = self._state.reports, self._state.lives.values()
        return max(lives, key=lambda x: (x.contributed, reports[x.number].leads), default=None)

    def _homes(self, life: Life) -> list[int]:
        hosts = self._state.reports[life.number].hosts
        return [at for _, at in sorted((rank, at) for at in hosts for rank in hosts[at])]

    def _twins(self, life: Life) -> Iterator[Life]:
        """The first that has no rank on the same host, and the first such that trains."""
        homes, waits = self._homes(life), False
        for other in self._state.lives.values():
            if (other.contributed or not waits) and all(map(int.__ne__, self._homes(other), homes)):
                yield other
                if other.contributed:
                    return
                waits = True

    def _view(self) -> _View:
        state, life = self._state, self._life()
        heard = {number: host.report for number, host in state.audible().items() if host.report}
        reports = {number: report.stocks for number, report in heard.items() if report.stocks}
        ips = {number: report.address[0] for number, report in reports.items()}
        # Launchers that were started one by one on loopback stand for hosts.
        apart = len(set(ips.values())) == 1 and all(each.wants_events for each in heard.values())
        places, stocks = {}, defaultdict[tuple[int, int], dict[int, Stock]](dict)
        for host, report in reports.items():
            slot = state.settings.layout.slot_at(host * state.settings.slots_a_host)
            rack, machine = state.settings.layout.locate(slot)[0], str(host) if apart else ips[host]
            places[host] = Place(state.buildings.of(slot), rack, machine)
            for stock in report.shards:
                stocks[stock.job, stock.rank][host] = stock
        return _View(reports, places, stocks, self._homes(life) if life else [])

    def _turn(self, view: _View, job: int, *, paired: bool) -> None:
        """Take the job's round as far as it can go."""
        before = keeping = self._keeping.get(job, Keeping())
        own = [view.stocks[job, rank].get(home) for rank, home in enumerate(view.homes)]
        if job < self._job.job and any(stock and stock.emptied for stock in own):
            self._keeping.pop(job, None)  # Its last state is in storage.
            return
        if keeping.anchor and self._is_undone(job, keeping.anchor):
            keeping = replace(keeping, anchor=None)
        if keeping.target:
            keeping = self._settle(view, job, keeping)
        newest = max((stock.newest for stock in own if stock and stock.newest), default=None)
        ended = job < self._job.job or bool(self._state.record.over)
        if keeping.mark and newest:
            keeping = self._aim(view, job, keeping, last=newest if ended else None)
        fresh = _after(keeping.anchor)
        if newest and paired and not (keeping.mark or keeping.target):
            mark = newest if ended else max(fresh, (*newest[:2], newest[2] + self._lead))
            if mark >= fresh and self._state.now >= self._rests_until:
                keeping = replace(keeping, mark=mark)
        if keeping != before:
            self._count += 1
            self._keeping[job] = replace(keeping, id=(self._epoch, self._count))

    def _aim(self, view: _View, job: int, keeping: Keeping, last: StateName | None) -> Keeping:
        """Make a target of the mark, or give the mark up. No state comes after the ``last``."""
        assert keeping.mark
        if last and last < keeping.mark:
            return replace(keeping, mark=None)
        marked = set()
        for rank, home in enumerate(view.homes):
            stock = view.stocks[job, rank].get(home)
            told = stock and view.reports[home].keeping.get(job)
            if not (stock and stock.marked and told and told.mark == keeping.mark):
                return keeping
            marked.add(stock.marked)
        if len(marked) == 1:
            self._lead = self._lead * 3 // 4
            return replace(keeping, mark=None, target=marked.pop())
        if len({name[:2] for name in marked}) == 1:  # Steps are quicker than these messages.
            self._lead = min(2 * self._lead + 1, _LONGEST_LEAD)
        return replace(keeping, mark=None)

    def _settle(self, view: _View, job: int, keeping: Keeping) -> Keeping:
        """Make an anchor of the target, or give the target up."""
        target = keeping.target
        assert target
        if self._is_undone(job, target) or not self._is_whole(view, job, target):
            return replace(keeping, target=None)
        if all(len(view.machines(view.holders(job, rank, target))) > 1 for rank in self._ranks):
            self._pause = COPY_PAUSES[0]
            self._exposure.anchored()
            return replace(keeping, anchor=target, target=None)
        for host, report in view.reports.items():
            if trouble := next((each for each in report.troubles if each.name == target), None):
                self._exposure.failed(f"{self._state.name(host)} {trouble.text}")
                self._rests_until = self._state.now + self._pause
                self._pause = min(2 * self._pause, COPY_PAUSES[1])
                # Where memory is short, the ranks need the anchor's buffer for newer snapshots.
                return replace(
                    keeping, target=None, anchor=None if trouble.full else keeping.anchor
                )
        return keeping

    def _is_undone(self, job: int, name: StateName) -> bool:
        rollbacks = self._job.rollbacks if job == self._job.job else ()
        return any(name[0] < each.serial and name[2] > each.step for each in rollbacks)

    def _is_whole(self, view: _View, job: int, name: StateName) -> bool:
        return all(view.holders(job, rank, name) for rank in self._ranks)

    def _orders(self, view: _View, neighbours: dict[int, int]) -> dict[int, CopyOrders]:
        keeping = dict(self._keeping)
        fetches: dict[int, list[Fetch]] = {host: [] for host in view.reports}
        for job, each in keeping.items():
            for name in (n for n in (each.anchor, each.target) if n):
                for rank in self._ranks if self._is_whole(view, job, name) else ():
                    if len(view.machines(holders := view.holders(job, rank, name))) > 1:
                        continue
                    # A rank that has moved gets it at its new home, and restores from there.
                    near = view.homes[rank : rank + 1] + [neighbours.get(h, h) for h in holders]
                    far = (
                        h for h in near if h in fetches and len(view.machines([h, *holders])) > 1
                    )
                    if (host := next(far, None)) is not None:
                        source = view.reports[holders[0]].address
                        fetches[host].append(Fetch(job, rank, name, source))
        having: defaultdict[int, set[int]] = defaultdict(set)  # by rank
        for (_, rank), stocks in view.stocks.items():
            having[rank].update(stocks)
        sources: defaultdict[int, dict[int, list[tuple[str, int]]]] = defaultdict(dict)
        for life in self._state.lives.values():
            for rank, home in enumerate(self._homes(life)):
                hosts = sorted(having[rank], key=lambda host: (host != home, host))
                sources[home][rank] = [view.reports[host].address for host in hosts]
        return {h: CopyOrders(keeping, tuple(fetches[h]), sources[h]) for h in view.reports}


def _after(name: StateName | None) -> StateName:
    return (*name[:2], name[2] + 1) if name else (0, "", 0)
