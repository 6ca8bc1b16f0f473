"""The coordinator as a child of a launcher: restarted when it dies, and never left behind."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

from paft.control import sockets
from paft.control.store.files import RunFolder
from paft.launch.backoff import Backoff, ending
from paft.launch.host.machine import reserve_port
from paft.launch.options import LaunchError
from paft.launch.output import Terminal
from paft.launch.workers import process_tree
from paft.system.shortage import summary
from paft.timing import STOPPED_AFTER, STUCK_AFTER

_OVERTAKEN = 3


class CoordinatorProcess:
    def __init__(
        self, address: str, terminal: Terminal | None = None, patience: float = math.inf
    ) -> None:
        host, port = sockets.split_address(address)
        try:
            # Held throughout, so that nothing takes the port while the coordinator restarts.
            self._port = reserve_port(sockets.resolve(host), port)
        except OSError as error:
            raise LaunchError(
                f"cannot listen on {address}: {error.strerror}; choose another --address."
            ) from None
        self.address = f"{host}:{self._port.getsockname()[1]}"
        self._output = terminal.inlets if terminal else (None, None)
        self._backoff = Backoff("the coordinator", patience, terminal.say if terminal else print)
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    @property
    def finished(self) -> bool:
        return self._process is not None and self._process.poll() == 0

    def tend(
        self, run_dir: Path, heard: float, now: float, held: int | None = None, epoch: int = 0
    ) -> None:
        """Start it if it does not run.

        ``heard`` is when it last answered, in ``epoch``. ``held`` has the run directory open.
        """
        if self._process and self._has_died(self._process, heard, now):
            code, self._process = self._process.returncode, None
            if code == _OVERTAKEN:
                raise LaunchError(f"another job has taken over the run directory {run_dir}.")
            if heard > self._started:
                self._backoff.worked()
            else:
                self._backoff.failed(ending(code), now)
        if self._process or now < self._backoff.due:
            return
        self._started = now
        arguments = os.getpid(), self.address, run_dir, held or "", epoch
        try:
            self._process = process_tree.spawn(
                "paft.launch.coordinator", arguments, self._output, [held] if held else []
            )
        except OSError as error:
            self._backoff.failed(summary(error), now)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._port.close()

    def _has_died(self, process: subprocess.Popen[bytes], heard: float, now: float) -> bool:
        silence = now - max(heard, self._started)
        overdue = process.poll() is None and silence > STOPPED_AFTER
        if overdue and (silence > STUCK_AFTER or process_tree.is_stopped(process.pid)):
            process.kill()
        return process.poll() not in (None, 0)


def main() -> None:
    launcher, address, run_dir, held, epoch = sys.argv[1:]
    process_tree.die_with(int(launcher))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler may send it to every process
    from paft.control.service import serve

    folder = RunFolder(Path(run_dir), int(held) if held else None)
    os._exit(_OVERTAKEN if serve(address, folder, after=int(epoch)) else 0)


if __name__ == "__main__":
    main()
