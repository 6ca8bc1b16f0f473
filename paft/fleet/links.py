"""Finds cut links between hosts that both still reach the coordinator."""

from itertools import product

from paft.events import Cause
from paft.fleet.messages import HostReport, Probe
from paft.fleet.records import Life
from paft.fleet.state import ClusterState
from paft.protocol import signals
from paft.timing import HOST_SILENCE, PROBE_PAUSE

MOST_TARGETS = 256  # of one probe


class Links:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.probes: dict[int, Probe] = {}  # under way, by host
        self._not_before: dict[int, float] = {}
        self._cut: dict[int, set[int]] = {}  # by host: those that it last failed to reach

    def test(self, lives: tuple[int, ...]) -> None:
        reports = self._state.reports
        hosts = sorted({host for life in lives if life in reports for host in reports[life].hosts})
        for index, host in enumerate(hosts):
            self._probe(host, (hosts[index + 1 :] + hosts[:index])[:MOST_TARGETS])

    def isolate(self, life: Life) -> None:
        """Keep work off the hosts of a life that was dismissed for a cut link."""
        state = self._state
        for host in state.reports[life.number].hosts:
            peers = self._cut.get(host, set()) | {h for h, cut in self._cut.items() if host in cut}
            if peers := peers - state.record.isolated.keys():
                state.put("isolated", host, frozenset(peers))
                state.review(host)
                names = ", ".join(map(state.name, sorted(peers)[:4]))
                state.note(f"{state.name(host)} gets no replica until it can reach {names}")

    def hear(self, report: HostReport) -> None:
        state, host = self._state, report.host
        probe = self.probes.get(host)
        if not probe or probe.id not in report.probed:
            return
        del self.probes[host]
        self._not_before[host] = state.now + PROBE_PAUSE
        if state.congested and report.probed[probe.id]:
            return  # a full link loses probes too; a cut one soon stops the transfer
        self._cut[host] = {peer for peer in report.probed[probe.id] if self._audible(peer)}
        if host not in state.record.isolated:
            self._sever(host)
        elif not self._cut[host] and probe.targets.keys() >= self._peers(host):
            self._readmit(host)

    def advance(self) -> None:
        for host in self._state.record.isolated:
            if peers := self._peers(host):
                self._probe(host, sorted(peers))
            else:
                self._readmit(host)

    def _peers(self, host: int) -> set[int]:
        return set(filter(self._audible, self._state.record.isolated[host]))

    def _readmit(self, host: int) -> None:
        self._state.drop("isolated", host)
        self._state.review(host)
        self._cut.clear()
        self._state.note(f"{self._state.name(host)} can reach its peers again")

    def _audible(self, number: int) -> bool:
        """A host that --host-timeout lets be silent for longer has no cut link to blame."""
        host = self._state.hosts.get(number)
        quiet = host and self._state.now - host.heard > HOST_SILENCE and not self._state.congested
        return bool(host and host.audible and not quiet)

    def _probe(self, host: int, peers: list[int]) -> None:
        state = self._state
        if host not in self.probes and state.now >= self._not_before.get(host, 0):
            reports = {peer: state.hosts[peer].report for peer in filter(self._audible, peers)}
            if targets := {peer: report.address for peer, report in reports.items() if report}:
                self.probes[host] = Probe(state.new_id(), targets)

    def _sever(self, host: int) -> None:
        state = self._state
        for peer in sorted(self._cut[host]):
            text = f"{state.name(host)} cannot reach {state.name(peer)}"
            for number in sorted(state.hosts[host].lives & state.hosts[peer].lives):
                self.isolate(state.lives[number])
                state.lose(state.lives[number], Cause("link", text))
            ends = sorted(state.hosts[host].lives), sorted(state.hosts[peer].lives)
            if pairs := tuple(product(*ends)):
                state.emit(signals.Severed(pairs))
