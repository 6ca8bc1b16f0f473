"""Finds cut links between hosts that both still reach the coordinator."""

from itertools import product

from paft.events import Cause
from paft.fleet.messages import HostReport, Probe
from paft.fleet.restarts import Restarts
from paft.fleet.state import ClusterState, Life
from paft.protocol import signals

PAUSE = 1.0  # seconds between one host's probes
MOST_TARGETS = 256  # of one probe


class Links:
    def __init__(self, roster: ClusterState, lives: Restarts) -> None:
        self._roster = roster
        self._lives = lives
        self.probes: dict[int, Probe] = {}  # under way, by host
        self._not_before: dict[int, float] = {}
        self._cut: dict[int, set[int]] = {}  # by host: those that it last failed to reach

    def test(self, lives: tuple[int, ...]) -> None:
        watches = self._roster.watches
        hosts = sorted({host for life in lives if life in watches for host in watches[life].hosts})
        for index, host in enumerate(hosts):
            self._probe(host, (hosts[index + 1 :] + hosts[:index])[:MOST_TARGETS])

    def isolate(self, life: Life) -> None:
        """The life was dismissed for a cut link, and another in its place would fare the same."""
        isolated = self._roster.memo.isolated
        for host in self._roster.watches[life.number].hosts:
            peers = self._cut.get(host, set()) | {h for h, cut in self._cut.items() if host in cut}
            if peers := peers - isolated.keys():
                isolated[host] = peers
                self._roster.review(host)
                names = ", ".join(map(self._roster.name, sorted(peers)[:4]))
                self._roster.note(
                    f"{self._roster.name(host)} gets no replica until it can reach {names}"
                )

    def hear(self, report: HostReport) -> None:
        roster, host = self._roster, report.host
        probe = self.probes.get(host)
        if not probe or probe.id not in report.probed:
            return
        del self.probes[host]
        roster.changed = True
        self._not_before[host] = roster.now + PAUSE
        if roster.congested and report.probed[probe.id]:
            return  # a full link loses probes too; a cut one soon stops the transfer
        self._cut[host] = {peer for peer in report.probed[probe.id] if self._audible(peer)}
        if host not in roster.memo.isolated:
            self._sever(host)
        elif not self._cut[host] and probe.targets.keys() >= self._peers(host):
            self._readmit(host)

    def advance(self) -> None:
        for host in list(self._roster.memo.isolated):
            if peers := self._peers(host):
                self._probe(host, sorted(peers))
            else:
                self._readmit(host)

    def _peers(self, host: int) -> set[int]:
        return set(filter(self._audible, self._roster.memo.isolated[host]))

    def _readmit(self, host: int) -> None:
        del self._roster.memo.isolated[host]
        self._cut.clear()
        self._roster.review(host)
        self._roster.note(f"{self._roster.name(host)} can reach its peers again")

    def _audible(self, number: int) -> bool:
        host = self._roster.hosts.get(number)
        return host is not None and not host.silent and not host.gone

    def _probe(self, host: int, peers: list[int]) -> None:
        roster = self._roster
        if host not in self.probes and roster.now >= self._not_before.get(host, 0):
            reports = {peer: roster.hosts[peer].report for peer in peers}
            if targets := {peer: report.address for peer, report in reports.items() if report}:
                self.probes[host] = Probe(roster.new_id(), targets)

    def _sever(self, host: int) -> None:
        roster = self._roster
        for peer in sorted(self._cut[host]):
            text = f"{roster.name(host)} cannot reach {roster.name(peer)}"
            for number in sorted(roster.hosts[host].lives & roster.hosts[peer].lives):
                self.isolate(roster.lives[number])
                self._lives.lose(roster.lives[number], Cause("link", text))
            ends = sorted(roster.hosts[host].lives), sorted(roster.hosts[peer].lives)
            if pairs := tuple(product(*ends)):
                roster.emit(signals.Severed(pairs))
