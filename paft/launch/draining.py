"""Asks a live job to move its work off slots, and waits until it has."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from paft.control.store import EtcdJob
from paft.fleet.messages import Drain, Draining
from paft.launch.requests import RequestError, Requests


class Drainer:
    def __init__(self, run: Path | EtcdJob, timeout: float) -> None:
        self._requests, self._timeout = Requests(run), timeout

    def drain(self, *names: str) -> None:
        if not self._until(Drain(names), lambda answer: not answer.busy):
            raise RequestError(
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
                raise RequestError(f"replicas were still healing after {self._timeout:g} s.")
            say(f"draining {name}")
            self.drain(name)
            place = {"PAFT_RACK": name.partition("/")[0], "PAFT_SLOT": name if "/" in name else ""}
            if code := subprocess.call(command, shell=True, env=os.environ | place):
                raise RequestError(
                    f"the command failed on {name} (exit code {code}), which stays drained; "
                    "mend it, and give it back with --undo."
                )
            self.undo(name)
            say(f"{name} is back in use")

    def _until(self, request: Drain, reached: Callable[[Draining], bool]) -> bool:
        return self._requests.until(request, Draining, reached, self._timeout) is not None

    def _ask(self, request: Drain) -> Draining:
        return self._requests.ask(request, Draining)
