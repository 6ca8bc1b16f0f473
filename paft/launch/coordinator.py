"""The coordinator as a child of a launcher: restarted when it dies, and never left behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from paft.control import sockets
from paft.launch import kin
from paft.launch.machine import reserve_port
from paft.launch.options import LaunchError

STOPPED_AFTER = 1.5  # seconds of silence, after which a stopped coordinator is replaced
STUCK_AFTER = 60.0  # the same for one that still runs
TRIES = 5  # starts in a row that never answer
_OVERTAKEN = 3


class CoordinatorProcess:
    def __init__(self, address: str) -> None:
        host, port = sockets.split_address(address)
        try:
            # Held throughout, so that nothing takes the port while the coordinator restarts.
            self._port = reserve_port(sockets.resolve(host), port)
        except OSError as error:
            raise LaunchError(
                f"cannot listen on {address}: {error.strerror}; choose another --address."
            ) from None
        self.address = f"{host}:{self._port.getsockname()[1]}"
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._tries = 0

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    @property
    def finished(self) -> bool:
        return self._process is not None and self._process.poll() == 0

    def tend(self, run_dir: Path, heard: float, now: float) -> None:
        """Start it if it does not run. ``heard`` is when it last answered."""
        if self._process:
            silence = now - max(heard, self._started)
            if self._process.poll() is None and silence > STOPPED_AFTER:
                stopped = psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
                if stopped or silence > STUCK_AFTER:
                    self._process.kill()
            if self._process.poll() in (None, 0):
                return
            if self._process.returncode == _OVERTAKEN:
                raise LaunchError(f"another job has taken over the run directory {run_dir}.")
            self._tries = 0 if heard > self._started else self._tries + 1
            if self._tries >= TRIES:
                raise LaunchError(f"the coordinator failed {TRIES} times in a row.")
        self._started = now
        self._process = subprocess.Popen(
            [*kin.python("paft.launch.coordinator"), str(os.getpid()), self.address, str(run_dir)],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._port.close()


def main() -> None:
    launcher, address, run_dir = sys.argv[1:]
    kin.die_with(int(launcher))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler may send it to every process
    from paft.control.service import serve

    os._exit(_OVERTAKEN if serve(address, Path(run_dir)) else 0)


if __name__ == "__main__":
    main()
