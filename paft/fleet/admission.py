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

    def __init__(self, state: ClusterState, lives: Restarts) -> None:
        self._state, self._record, self._lives = state, state.record, lives
        self._refused: dict[str, str] = {}  # why, by sender

    @property
    def relaunched(self) -> bool:
        """Nothing is left of the launch: no launcher from before, and no replica that trained."""
        state, record = self._state, self._record
        if not record.fresh or record.over or record.exit_status:
            return False
        earlier = (host for number, host in state.hosts.items() if number not in record.fresh)
        trained = any(life.contributed for life in state.lives.values())
        return not trained and all(host.silent or host.gone for host in earlier)

    def admit(self, sender: str, report: HostReport) -> str | None:
        """Returns why the launcher must go, if it must."""
        state, record, number = self._state, self._record, report.host
        if refusal := self._refused.get(sender) or self._other_flags(report):
            return refusal
        other_text = self._other_text(report)
        if record.senders.get(number) != sender:
            if other_text and self._is_running():
                return self._refuse(sender, report, other_text)
            self._welcome(sender, report)
        if record.fresh and number not in record.fresh and not report.gone:
            record.fresh, state.changed = set(), True
        if not other_text:
            self._vouch(report)
        elif number not in record.fresh:
            state.hosts[number].silent = True
            state.review(number)
            self._bereave(number, "runs other code")
            return self._refuse(sender, report, other_text)
        return None

    def part(self, number: int, exit_status: ExitStatus) -> None:
        state = self._state
        if number == self._record.coordinating or all(host.gone for host in state.hosts.values()):
            state.end(exit_status.code, exit_status.text)
        else:
            state.note(f"{state.name(number)} has left")
            self._bereave(number, "has left")

    def _is_running(self) -> bool:
        state = self._state
        return any(
            host.report and not host.gone and state.now - host.heard < 2 * HEARTBEAT
            for number, host in state.hosts.items()
            if number not in self._record.fresh
        )

    def _other_flags(self, report: HostReport) -> str | None:
        ours, theirs = (msgspec.structs.asdict(s) for s in (self._state.settings, report.settings))
        if differing := [name.replace("_", " ") for name in ours if ours[name] != theirs[name]]:
            return (
                f"this launcher differs from the running job in its {' and '.join(differing)}; "
                "give every host the same flags"
            )
        return None

    def _other_text(self, report: HostReport) -> str | None:
        # Until the job has begun, the host that runs the coordinator has the last word.
        if report.run_dir and not self._record.began:
            return None
        names = self._differing(report)
        shown = [report.command[0] if name == SCRIPT else name for name in names[:_NAMED]]
        return ", ".join(shown + ["..."] * (len(names) > _NAMED)) or None

    def _differing(self, report: HostReport) -> list[str]:
        ours = self._record.sources
        return [name for name, digest in report.sources.items() if ours.get(name, digest) != digest]

    def _vouch(self, report: HostReport) -> None:
        state = self._state
        if self._differing(report):
            for host in state.hosts.values():
                host.vouched = 0  # so each names its files again
        if not report.sources.items() <= self._record.sources.items():
            self._record.sources |= report.sources
            state.changed = True
        if report.sources:
            state.hosts[report.host].vouched = len(report.sources)

    def _refuse(self, sender: str, report: HostReport, files: str) -> str:
        name = f"host {report.host} ({report.name})"
        self._state.note(f"{name} is refused: its text of {files} differs from the job's")
        self._refused[sender] = (
            f"this host's text of {files} differs from the running job's; put back the text that "
            "the job was launched with, or end the job and launch every host again"
        )
        return self._refused[sender]

    def _welcome(self, sender: str, report: HostReport) -> None:
        state, record, number = self._state, self._record, report.host
        if number in record.senders or record.began:
            record.fresh.add(number)
        if number in record.senders:
            self._refused[record.senders[number]] = f"another launcher has joined as host {number}"
            self._bereave(number, "was restarted")
            host = state.hosts[number]
            host.report = host.orders = None
            host.silent, host.vouched = False, 0
            state.note(f"host {number} ({report.name}) is back")
        state.hosts.setdefault(number, Host(state.now))
        record.senders[number], record.actions[number] = sender, []
        if report.run_dir:
            record.coordinating, record.run_dir, record.command = (
                number,
                report.run_dir,
                report.command,
            )
        state.changed = True

    def _bereave(self, number: int, how: str) -> None:
        for life in self._state.lives_on(number):
            rank = self._state.watches[life.number].hosts[number][0][0]
            self._lives.lose(life, Cause("host", f"{self._state.name(number)} {how}", rank))
