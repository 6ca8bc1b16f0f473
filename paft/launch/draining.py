"""Asks a live job to move its work off slots, and waits until it has."""

import os
import secrets
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from paft.control import sockets
from paft.control.store import open_store
from paft.fleet.messages import Drain, Draining
from paft.timing import DRAIN_PATIENCE

_PAUSE = 0.05


class DrainError(Exception):
    """The text is for the user."""


class Drainer:
    def __init__(self, run_dir: Path, timeout: float) -> None:
        self._run_dir, self._store, self._timeout = run_dir, open_store(run_dir), timeout
        if not self._store.is_live():
            raise DrainError(f"no job is running in {run_dir}; give the run directory of one.")

    def drain(self, *names: str) -> None:
        if not self._until(Drain(names), lambda answer: not answer.busy):
            raise DrainError(
                f"work is still on {', '.join(names)} after {self._timeout:g} s: the job cannot "
                "spare its replica, and has no free slots to start it on first. It moves as soon "
                "as it can; --undo takes the request back."
            )

    def undo(self, *names: str) -> None:
        self._ask(Drain(names, undo=True))

    def upgrade(self, names: list[str], command: str, say: Callable[[str], None]) -> None:
        """Drain each place in turn, run the command, and give it back. No names: all racks."""
        racks = self._ask(Drain()).racks
        for name in names or map(str, range(racks)):
            if not self._until(Drain(), lambda answer: answer.settled):
                raise DrainError(f"replicas were still healing after {self._timeout:g} s.")
            say(f"draining {name}")
            self.drain(name)
            place = {"PAFT_RACK": name.partition("/")[0], "PAFT_SLOT": name if "/" in name else ""}
            if code := subprocess.call(command, shell=True, env=os.environ | place):
                raise DrainError(
                    f"the command failed on {name} (exit code {code}), which stays drained; "
                    "mend it, and give it back with --undo."
                )
            self.undo(name)
            say(f"{name} is back in use")

    def _until(self, request: Drain, reached: Callable[[Draining], bool]) -> bool:
        deadline = time.monotonic() + self._timeout
        while not reached(self._ask(request)):
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE)
        return True

    def _ask(self, request: Drain) -> Draining:
        deadline = time.monotonic() + DRAIN_PATIENCE
        while time.monotonic() < deadline and self._store.is_live():
            # Anew each time, since the coordinator may have moved.
            context: sockets.Context = zmq.Context()
            address, name = self._store.address() or "", f"client:{secrets.token_hex(8)}"
            with context, sockets.connect(context, address, name) as socket:
                if socket.poll(1000, zmq.POLLOUT):
                    sockets.offer(socket, msgspec.msgpack.encode(request))
                if socket.poll(1000):
                    answer = msgspec.msgpack.decode(socket.recv(), type=Draining)
                    if answer.error:
                        raise DrainError(answer.error)
                    return answer
        raise DrainError(f"the job in {self._run_dir} has ended, or does not answer.")
