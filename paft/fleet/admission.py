"""Which launchers belong to the job: those with its flags, whose workers run its script's text."""

import msgspec

from paft.events import Cause
from paft.fleet.messages import HEARTBEAT, SCRIPT, ExitStatus, HostReport
from paft.fleet.restarts import Restarts
from paft.fleet.state import ClusterState, Host

_NAMED = 4  # files, in a refusal


class Admission:
    """A launcher that replaces another is *fresh* until one from before is heard again.

    Until then it may be a host that rejoins the job, or the first of a relaunch of all of it.
    """

    def __init__(self, roster: ClusterState, lives: Restarts) -> None:
        self._roster, self._memo, self._lives = roster, roster.memo, lives
        self._refused: dict[str, str] = {}  # why, by sender

    @property
    def relaunched(self) -> bool:
        """Nothing is left of the launch: no launcher from before, and no replica that trained."""
        roster, memo = self._roster, self._memo
        if not memo.fresh or memo.over or memo.verdict:
            return False
        earlier = (host for number, host in roster.hosts.items() if number not in memo.fresh)
        trained = any(life.contributed for life in roster.lives.values())
        return not trained and all(host.silent or host.gone for host in earlier)

    def admit(self, sender: str, report: HostReport) -> str | None:
        """Returns why the launcher must go, if it must."""
        roster, memo, number = self._roster, self._memo, report.host
        if refusal := self._refused.get(sender) or self._other_flags(report):
            return refusal
        other_text = self._other_text(report)
        if memo.senders.get(number) != sender:
            if other_text and self._is_running():
                return self._refuse(sender, report, other_text)
            self._welcome(sender, report)
        if memo.fresh and number not in memo.fresh and not report.gone:
            memo.fresh, roster.changed = set(), True
        if not other_text:
            self._vouch(report)
        elif number not in memo.fresh:
            roster.hosts[number].silent = True
            roster.review(number)
            self._bereave(number, "runs other code")
            return self._refuse(sender, report, other_text)
        return None

    def part(self, number: int, verdict: ExitStatus) -> None:
        roster = self._roster
        if number == self._memo.coordinating or all(host.gone for host in roster.hosts.values()):
            roster.end(verdict.code, verdict.text)
        else:
            roster.note(f"{roster.name(number)} has left")
            self._bereave(number, "has left")

    def _is_running(self) -> bool:
        roster = self._roster
        return any(
            host.report and not host.gone and roster.now - host.heard < 2 * HEARTBEAT
            for number, host in roster.hosts.items()
            if number not in self._memo.fresh
        )

    def _other_flags(self, report: HostReport) -> str | None:
        ours, theirs = (msgspec.structs.asdict(s) for s in (self._roster.settings, report.settings))
        if differing := [name.replace("_", " ") for name in ours if ours[name] != theirs[name]]:
            return (
                f"this launcher differs from the running job in its {' and '.join(differing)}; "
                "give every host the same flags"
            )
        return None

    def _other_text(self, report: HostReport) -> str | None:
        # Until the job has begun, the host that runs the coordinator has the last word.
        if report.run_dir and not self._memo.began:
            return None
        names = self._differing(report)
        shown = [report.command[0] if name == SCRIPT else name for name in names[:_NAMED]]
        return ", ".join(shown + ["..."] * (len(names) > _NAMED)) or None

    def _differing(self, report: HostReport) -> list[str]:
        ours = self._memo.sources
        return [name for name, digest in report.sources.items() if ours.get(name, digest) != digest]

    def _vouch(self, report: HostReport) -> None:
        roster = self._roster
        if self._differing(report):
            for host in roster.hosts.values():
                host.vouched = 0  # so each names its files again
        if not report.sources.items() <= self._memo.sources.items():
            self._memo.sources |= report.sources
            roster.changed = True
        if report.sources:
            roster.hosts[report.host].vouched = len(report.sources)

    def _refuse(self, sender: str, report: HostReport, files: str) -> str:
        name = f"host {report.host} ({report.name})"
        self._roster.note(f"{name} is refused: its text of {files} differs from the job's")
        self._refused[sender] = (
            f"this host's text of {files} differs from the running job's; put back the text that "
            "the job was launched with, or end the job and launch every host again"
        )
        return self._refused[sender]

    def _welcome(self, sender: str, report: HostReport) -> None:
        roster, memo, number = self._roster, self._memo, report.host
        if number in memo.senders or memo.began:
            memo.fresh.add(number)
        if number in memo.senders:
            self._refused[memo.senders[number]] = f"another launcher has joined as host {number}"
            self._bereave(number, "was restarted")
            host = roster.hosts[number]
            host.report = host.orders = None
            host.silent, host.vouched = False, 0
            roster.note(f"host {number} ({report.name}) is back")
        roster.hosts.setdefault(number, Host(roster.now))
        memo.senders[number], memo.actions[number] = sender, []
        if report.run_dir:
            memo.coordinating, memo.run_dir, memo.command = number, report.run_dir, report.command
        roster.changed = True

    def _bereave(self, number: int, how: str) -> None:
        for life in self._roster.lives_on(number):
            rank = self._roster.watches[life.number].hosts[number][0][0]
            self._lives.lose(life, Cause("host", f"{self._roster.name(number)} {how}", rank))
