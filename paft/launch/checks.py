"""Runs the health checks that the supervisor asks for."""

import os
import signal
from pathlib import Path

from paft.fleet.messages import Check
from paft.launch.forking import HealthCheck
from paft.launch.loop import Loop
from paft.launch.machine import Machine
from paft.launch.processes import Process, Processes

PATIENCE = 600.0  # seconds for the slot to fall vacant and the check to end


class Checks:
    def __init__(
        self, command: str | None, machine: Machine, processes: Processes, loop: Loop
    ) -> None:
        self._command, self._machine, self._processes = command, machine, processes
        self._loop = loop
        self._deadlines: dict[int, float] = {}
        self._running: dict[int, Process] = {}
        self.results: dict[int, str] = {}  # the flaw, or nothing
        self.changed = False

    def match(self, checks: tuple[Check, ...], logs: Path) -> None:
        for number in self._deadlines.keys() - {check.id for check in checks}:
            del self._deadlines[number]
            self.results.pop(number, None)
            if process := self._running.pop(number, None):
                self._processes.signal(process, signal.SIGKILL)
        for check in checks:
            deadline = self._deadlines.setdefault(check.id, self._loop.now + PATIENCE)
            if check.id in self.results:
                continue
            if self._loop.now > deadline:
                self._finish(check, f"no answer in {PATIENCE:g} s")
            elif self._processes.ready and check.slot not in self._processes.occupied():
                self._start(check, logs)

    def _start(self, check: Check, logs: Path) -> None:
        log = logs / f"check-slot{check.slot.replace('/', '-')}.log"
        try:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        except OSError:  # a full disk is no flaw of the slot
            log, output = Path(os.devnull), os.open(os.devnull, os.O_WRONLY)

        def on_end(code: int) -> None:
            if self._running.pop(check.id, None):
                self._finish(check, _flaw(code, log) if code else "")

        variables = self._machine.slot_variables(check.slot, [check.device])
        self._running[check.id] = self._processes.fork(
            HealthCheck(self._command), variables, [output, os.dup(output)], on_end
        )

    def _finish(self, check: Check, flaw: str) -> None:
        self.results[check.id] = flaw
        self.changed = True


def _flaw(code: int, log: Path) -> str:
    last = log.read_text(errors="replace").strip().rpartition("\n")[2] if log.exists() else ""
    return last[:300] or (f"exit code {code}" if code > 0 else f"signal {-code}")
