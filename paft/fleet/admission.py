"""Which launchers belong to the job, and under which numbers.

A launcher belongs if it has the job's name, flags, arguments and code. One that replaces another is
*fresh* until an earlier launcher is heard again. Until then the supervisor cannot tell a host that
rejoins the job from the first host of a relaunch.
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
        """Return why the launcher is refused, if its flags or its code differ from the job's."""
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
        """Give the launcher a free number, or else a silent host's. None if there is neither."""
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
        """Take a numbered launcher into the job, or return why it is refused."""
        state, number = self._state, report.host
        differs = bool(self._difference(report))
        # Until the job has begun, the host that runs the coordinator has the last word.
        agrees = not differs or (sender == state.holder and not state.record.began)
        if state.record.senders.get(number) != sender and not self._welcome(sender, report):
            return self._refused[sender]
        if state.record.fresh and number not in state.record.fresh and not report.gone:
            # A launcher from before was heard, so the fresh ones have rejoined its job.
            state.amend(fresh=frozenset())
        if agrees:
            self._accept_sources(report, overrules=differs)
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
        if host or state.record.began:
            state.amend(fresh=state.record.fresh | {number})
        if host:
            state.lose_host(number, "was restarted")
            host.report, host.silent, host.accepted = None, False, 0
        if state.record.began and (state.settings.min_hosts or not host):
            state.note(f"host {number} ({report.name}) has joined")
        elif host:
            state.note(f"host {number} ({report.name}) is back")
        state.hosts.setdefault(number, Host(state.now))
        state.put("senders", number, sender)
        state.put("actions", number, ())
        state.house(number, report.building)
        return True

    def _accept_sources(self, report: HostReport, *, overrules: bool) -> None:
        state = self._state
        if overrules:
            state.amend(command=report.command)
            for host in state.hosts.values():
                host.accepted = 0  # so each names its files again
        if not report.sources.items() <= state.record.sources.items():
            state.amend(sources={**state.record.sources, **report.sources})
        if report.sources:
            state.hosts[report.host].accepted = len(report.sources)

    def _is_heard(self, host: Host) -> bool:
        return bool(host.report) and not host.gone and self._state.now - host.heard < 2 * HOST_BEAT

    def _is_running(self) -> bool:
        hosts, fresh = self._state.hosts, self._state.record.fresh
        return any(self._is_heard(host) for number, host in hosts.items() if number not in fresh)

    def _difference(self, report: HostReport) -> tuple[str, str] | None:
        """Say how the host's code or arguments differ from the job's, and how to mend that."""
        record = self._state.record
        ours = record.sources
        if edited := [
            name for name, text in report.sources.items() if ours.get(name, text) != text
        ]:
            shown = [report.command[0] if name == SCRIPT else name for name in edited[:_NAMED]]
            files = ", ".join(shown) + (", ..." if len(edited) > _NAMED else "")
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
    layout, most = settings.layout, settings.hosts
    flags = {
        "--job": settings.job,
        "--hosts": f"{settings.min_hosts}:{most}" if settings.min_hosts else most,
        "--platform": layout.platform,
        "--replica-size": layout.replica_size,
        "--spares": layout.spares,
        "--replicas": layout.replicas,
        "--slice": layout.slice,
        "--racks": layout.racks,
        "--reserve-racks": layout.reserve_racks,
        "--building": "given" if settings.named_buildings else None,
        "--buildings": settings.buildings or None,
        "--power-limit": settings.power_limit and settings.power_limit.text,
        "--power-ramp": settings.power_ramp,
        "--min-replicas": settings.min_replicas,
        "--hang-timeout": settings.hang_timeout,
        "--host-timeout": settings.host_timeout,
        "--start-timeout": settings.start_timeout,
        "--inject": " ".join(fault.text for fault in settings.faults),
    }
    return {flag: "not given" if value in (None, "") else value for flag, value in flags.items()}
