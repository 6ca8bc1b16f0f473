"""Which launchers belong to the job, and under which numbers.

Those belong that have its name, flags and arguments, and whose workers run its script's text. One
that replaces another is *fresh* until one from before is heard again. Until then it may be a host
that rejoins the job, or the first of a relaunch of all of it.
"""

import shlex

from paft.fleet.messages import SCRIPT, HostReport, LaunchSettings
from paft.fleet.quarantine import Quarantine
from paft.fleet.records import Host
from paft.fleet.state import ClusterState
from paft.text import shortened
from paft.timing import HOST_BEAT

_NAMED = 4  # files, in a refusal


class Admission:
    def __init__(self, state: ClusterState, quarantine: Quarantine) -> None:
        self._state, self._quarantine = state, quarantine
        self._refused: dict[str, str] = {}  # why, by sender
        self._numbers = {sender: number for number, sender in state.record.senders.items()}

    def check(self, sender: str, report: HostReport) -> str | None:
        """Why the launcher must go, whatever its number."""
        state = self._state
        if sender not in self._refused and report.settings != state.settings:
            ours, theirs = _flags(state.settings), _flags(report.settings)
            flag = next((flag for flag in ours if ours[flag] != theirs[flag]), "--platform")
            what = f"{flag} is {theirs[flag]}, and the running job's is {ours[flag]}"
            self._refuse(sender, report, what, "give every host the same flags")
        if sender not in self._numbers and self._is_running():
            self._refuse_if_other(sender, report)
        return self._refused.get(sender)

    def number(self, sender: str, report: HostReport) -> int | None:
        """None if every place is taken. That of a host which may come back is the last to go."""
        state = self._state
        if not state.settings.min_hosts:
            return report.host
        if sender in self._numbers or report.gone:
            return self._numbers.get(sender)
        hosts = {number: state.hosts.get(number) for number in range(state.settings.hosts)}
        free = [number for number, host in hosts.items() if not host or host.gone]
        free += [
            number for number, host in hosts.items() if host and host.silent and not host.lives
        ]
        return next(iter(free), None)

    def admit(self, sender: str, report: HostReport) -> str | None:
        """Returns why the launcher must go, if it must."""
        state, number = self._state, report.host
        differs = bool(self._difference(report))
        # Until the job has begun, the host that runs the coordinator has the last word.
        agrees = not differs or (sender == state.holder and not state.record.began)
        if state.record.senders.get(number) != sender and not self._welcome(sender, report):
            return self._refused[sender]
        if state.record.fresh and number not in state.record.fresh and not report.gone:
            state.confirm_launch()
        if agrees:
            state.vouch(report, overrules=differs)
        elif number not in state.record.fresh:
            state.silence(number)
            state.lose_host(number, "runs other code")
            self._refuse_if_other(sender, report)
        return self._refused.get(sender)

    def _welcome(self, sender: str, report: HostReport) -> bool:
        state, number = self._state, report.host
        host = state.hosts.get(number)
        ours = host.report.run_dir if host and host.report and self._is_heard(host) else None
        if ours and report.run_dir not in (None, ours):
            what = f"--run-dir is {report.run_dir}, and host {number} is running with {ours}"
            self._refuse(sender, report, what, "give another job another --address")
            return False
        if before := state.record.senders.get(number):
            self._numbers.pop(before, None)
            if state.settings.min_hosts:  # what is known of the slots was of another machine
                self._quarantine.pardon(slots := state.settings.slots_of(number))
                state.fleet.undrain(*slots)
            else:
                self._refused[before] = f"another launcher has joined as host {number}"
        self._numbers[sender] = number
        state.welcome(sender, report)
        return True

    def _is_heard(self, host: Host) -> bool:
        return bool(host.report) and not host.gone and self._state.now - host.heard < 2 * HOST_BEAT

    def _is_running(self) -> bool:
        hosts, fresh = self._state.hosts, self._state.record.fresh
        return any(self._is_heard(host) for number, host in hosts.items() if number not in fresh)

    def _difference(self, report: HostReport) -> tuple[str, str] | None:
        """What it runs otherwise than the job, and the remedy."""
        record = self._state.record
        ours = record.sources
        if edited := [
            name for name, text in report.sources.items() if ours.get(name, text) != text
        ]:
            shown = [report.command[0] if name == SCRIPT else name for name in edited[:_NAMED]]
            files = ", ".join(shown + ["..."] * (len(edited) > _NAMED))
            return f"text of {files} differs from the running job's", (
                "put back the text that the job was launched with, or end the job and launch "
                "every host again"
            )
        if record.command and report.command[1:] != record.command[1:]:
            theirs, own = (shortened(shlex.join(x.command), 300) for x in (report, record))
            what = f"script is run as `{theirs}`, and the running job's as `{own}`"
            return what, "give every host the same arguments"
        return None

    def _refuse_if_other(self, sender: str, report: HostReport) -> None:
        if sender not in self._refused and (difference := self._difference(report)):
            self._refuse(sender, report, *difference)

    def _refuse(self, sender: str, report: HostReport, what: str, remedy: str) -> None:
        self._state.note(f"the launcher on {report.name} is refused: its {what}")
        self._refused[sender] = f"this host's {what}; {remedy}"


def _flags(settings: LaunchSettings) -> dict[str, object]:
    layout = settings.layout
    flags = {
        "--job": settings.job,
        "--hosts": f"{settings.min_hosts}:" * bool(settings.min_hosts) + str(settings.hosts),
        "--platform": layout.platform,
        "--replica-size": layout.replica_size,
        "--spares": layout.spares,
        "--replicas": layout.replicas,
        "--slice": layout.slice,
        "--racks": layout.racks,
        "--reserve-racks": layout.reserve_racks,
        "--building": "given" * settings.named_buildings,
        "--buildings": settings.buildings or None,
        "--power-limit": settings.power_limit and settings.power_limit.text,
        "--power-ramp": settings.power_ramp,
        "--min-replicas": settings.min_replicas,
        "--hang-timeout": settings.hang_timeout,
        "--start-timeout": settings.start_timeout,
        "--inject": " ".join(fault.text for fault in settings.faults),
    }
    return {flag: "not given" if value in (None, "") else value for flag, value in flags.items()}
