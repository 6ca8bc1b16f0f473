"""Answers for a coordinator that is waiting for its run directory, so that nobody gives it up."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from paft.control import sockets, wire
from paft.fleet.messages import HEARTBEAT, HOST_PREFIX, Stalled
from paft.protocol.messages import Greeting
from paft.system import threads

AFTER = 1.0  # seconds


class StandIn:
    """On a thread, since a call to a filesystem may never return. It decides nothing."""

    def __init__(self, router: sockets.Socket) -> None:
        self._router = router
        self._turn = threading.Lock()  # to use the socket
        self._away_since: float | None = None
        self._stop = threading.Event()
        self.reason = ""  # for the launchers' terminals
        self.kept: list[wire.Tell] = []  # all other messages are repeated
        self._thread = threads.start("paft-stand-in", self._run)

    @contextmanager
    def covering(self, reason: str) -> Iterator[None]:
        """The caller leaves the socket alone in this block."""
        self.reason, self._away_since = reason, time.monotonic()
        try:
            yield
        finally:
            with self._turn:
                self._away_since = None

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.wait(HEARTBEAT):
            with self._turn:
                if self._away_since is not None and time.monotonic() - self._away_since > AFTER:
                    self._answer()

    def _answer(self) -> None:
        answers: dict[bytes, Greeting | Stalled] = {}
        for sender, *frames in sockets.drain(self._router):
            if sender.startswith(HOST_PREFIX.encode()):
                answers[sender] = Stalled(self.reason)
            elif sender.startswith(wire.MEMBER_PREFIX.encode()):
                answers[sender] = Greeting(0)  # a sign of life from no epoch binds nobody
                with suppress(msgspec.DecodeError):
                    if isinstance(message := wire.from_member.decode(frames[-1]), wire.Tell):
                        self.kept.append(message)
        for sender, answer in answers.items():
            self._router.send_multipart([sender, wire.encode(answer)])
