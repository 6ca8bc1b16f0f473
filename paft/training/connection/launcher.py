"""The worker's end of its line to the launcher: progress, imports, leadership and faults."""

import os
import socket
from contextlib import suppress

import msgspec

from paft.faults.kinds import Failpoint
from paft.fleet.worker import Imported, Leading, Release, WorkerProgress, WorkerSpec
from paft.system import imports, leadership
from paft.timing import LAUNCHER_SILENCE


class LauncherClient:
    """Does nothing without a launcher."""

    def __init__(self, spec: WorkerSpec | None) -> None:
        self._speaks = spec is not None and spec.rank == 0
        self._socket = self._progress = None
        if spec:
            self._socket = socket.socket(fileno=os.dup(spec.channel))
            self._socket.settimeout(LAUNCHER_SILENCE)
            self._progress = os.dup(spec.progress)

    def mark(self, step: int, microbatch: int | None = None, samples: tuple[int, ...] = ()) -> None:
        """Called before the worker joins the job, and before each batch and each reduction."""
        if self._progress is None:
            return
        line = msgspec.json.encode(WorkerProgress(step, microbatch, samples)) + b"\n"
        with suppress(OSError):  # it only explains a death
            os.pwrite(self._progress, line, 0)
        if imports.active and imports.active.unsettled:
            # What new code has computed must not reach peers that run another text of it.
            imports.active.settle()
            self.ask(Imported())

    def lead(self, leads: bool) -> None:
        if self._socket and self._speaks:
            leadership.follow(leads)
            self._socket.send(msgspec.json.encode(Leading(leads)))

    def close(self) -> None:
        if self._socket and self._progress is not None:
            self._socket.close()
            os.close(self._progress)
            if imports.active:
                imports.active.leave_loop()
        self._socket = self._progress = None

    def ask(self, message: Failpoint | Imported) -> Release:
        assert self._socket
        self._socket.send(msgspec.json.encode(message))
        try:
            return msgspec.json.decode(self._socket.recv(4096), type=Release)
        except TimeoutError:
            raise TimeoutError(f"waited {LAUNCHER_SILENCE:.0f} s for the launcher") from None
