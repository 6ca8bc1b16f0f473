"""``--on-event``: runs the user's command for each notable event, in order and on a thread."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import msgspec

from paft.events import Event
from paft.launch.backoff import ending
from paft.launch.output import Spool
from paft.launch.workers import process_tree
from paft.timing import ALERT_PATIENCE


class Alerts:
    def __init__(self, command: str, output: int) -> None:
        """``output`` is a descriptor for all that the command prints."""
        self._command, self._output, self._complained = command, output, False
        self._spool: Spool[tuple[tuple[str, str], ...]] = Spool("paft-alerts", self._run)

    def send(self, event: Event, message: str, variables: Mapping[str, str]) -> None:
        record = msgspec.to_builtins(event) | {"message": message}
        self._spool.put(tuple(variables.items()), msgspec.json.encode(record) + b"\n")

    def close(self, patient: Callable[[], bool]) -> None:
        """The last events are those that people most want to hear of."""
        deadline = time.monotonic() + ALERT_PATIENCE
        self._spool.close(lambda: patient() and time.monotonic() < deadline)

    def _run(self, variables: tuple[tuple[str, str], ...], record: bytes) -> None:
        with subprocess.Popen(
            self._command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            env=os.environ | dict(variables),
            start_new_session=True,
        ) as process:
            try:
                process.communicate(record, ALERT_PATIENCE)
                problem = ending(process.returncode) if process.returncode else ""
            except subprocess.TimeoutExpired:
                process_tree.signal_group(process.pid, signal.SIGKILL)
                problem = f"ended after {ALERT_PATIENCE:g} s"
        if problem and not self._complained:
            self._complained = True
            with suppress(OSError):
                os.write(self._output, f"paft: --on-event failed ({problem})\n".encode())
