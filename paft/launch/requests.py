"""A command's line to the coordinator of a live job."""

import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
import zmq

from paft.control import sockets
from paft.control.store import EtcdJob, open_store, pointed_to
from paft.launch import schedulers
from paft.timing import DRAIN_PATIENCE


class Answer(Protocol):
    @property
    def error(self) -> str: ...


A = TypeVar("A", bound=Answer)

_PAUSE = 0.05


class RequestError(Exception):
    """The text is for the user."""


class Requests:
    def __init__(self, run: Path | EtcdJob) -> None:
        self._store = open_store((pointed_to(run) or run) if isinstance(run, Path) else run)
        self._where = run if isinstance(run, Path) else self._store.name
        if not self._store.is_live():
            raise RequestError(
                f"no job is running in {self._where}; give the run directory of one."
            )
        if isinstance(run, Path) and (run / schedulers.SECRET_FILE).exists():
            schedulers.share_secret(run)

    def until(
        self, request: msgspec.Struct, kind: type[A], reached: Callable[[A], bool], timeout: float
    ) -> A | None:
        """Ask again and again. None if the time runs out."""
        deadline = time.monotonic() + timeout
        while not reached(answer := self.ask(request, kind)):
            if time.monotonic() > deadline:
                return None
            time.sleep(_PAUSE)
        return answer

    def ask(self, request: msgspec.Struct, kind: type[A]) -> A:
        """It may arrive twice."""
        deadline = time.monotonic() + DRAIN_PATIENCE
        while time.monotonic() < deadline:
            # Anew each time, since the coordinator may have moved.
            context: sockets.Context = zmq.Context()
            address, name = self._store.look().claim.address, f"client:{secrets.token_hex(8)}"
            with context, sockets.connect(context, address, name) as socket:
                if socket.poll(1000, zmq.POLLOUT):
                    sockets.offer(socket, msgspec.msgpack.encode(request))
                if socket.poll(1000):
                    answer = msgspec.msgpack.decode(socket.recv(), type=kind)
                    if answer.error:
                        raise RequestError(answer.error)
                    return answer
            if self._store.last().ended:
                break
        raise RequestError(
            f"the job in {self._where} has ended, or does not answer to this "
            f"{sockets.SECRET_VARIABLE}."
        )
