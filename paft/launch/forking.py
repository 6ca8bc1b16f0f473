"""The launcher's end of the fork server, and the messages between the two."""

import contextlib
import os
import socket
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from paft.launch.kin import python

PACKET_BYTES = 1 << 17


class Script(msgspec.Struct, tag=True):
    """Comes with descriptors: stdout, stderr, the channel, and for rank 0 perhaps a listener."""

    ticket: bytes
    stack_file: str
    store_file: str | None  # where the replica's ranks meet, if they are all on this machine


class HealthCheck(msgspec.Struct, tag=True):
    """Comes with descriptors: stdout and stderr."""

    command: str | None  # None is the built-in check


class Fork(msgspec.Struct, tag=True):
    key: int
    task: Script | HealthCheck
    environment: dict[str, str]


class Signal(msgspec.Struct, tag=True):
    key: int
    number: int


class Ready(msgspec.Struct, tag=True):
    """The imports are done."""


class Complaint(msgspec.Struct, tag=True):
    """An import failed, and the server exits."""

    text: str


class Forked(msgspec.Struct, tag=True):
    key: int
    pid: int


class Paused(msgspec.Struct, tag=True):
    key: int
    stopped: bool


class Ended(msgspec.Struct, tag=True):
    key: int
    code: int  # negative for a signal


Request = Fork | Signal
News = Ready | Complaint | Forked | Paused | Ended

_NEWS: msgspec.msgpack.Decoder[News] = msgspec.msgpack.Decoder(News)


class ForkServer:
    """Never blocks: requests queue up while the server imports or forks."""

    def __init__(
        self,
        scratch: Path,
        preload: Sequence[str],
        argv: Sequence[str],
        environment: dict[str, str],
    ) -> None:
        self.socket, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        self.ready = False
        self.complaint = ""
        self._queue: deque[tuple[bytes, Sequence[int]]] = deque()
        arguments = [str(far.fileno()), str(scratch), ",".join(preload), *argv]
        with far:
            # In a session of its own it outlives a kill of the launcher's group, and cleans up.
            self._process = subprocess.Popen(
                [*python("paft.launch.forkserver"), *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[far.fileno()],
                env=environment,
                start_new_session=True,
            )

    def send(self, request: Request, descriptors: Sequence[int] = ()) -> None:
        """Takes over ``descriptors``, and closes them once they are sent."""
        self._queue.append((msgspec.msgpack.encode(request), descriptors))
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._queue:
                packet, descriptors = self._queue[0]
                socket.send_fds(self.socket, [packet], descriptors)
                self._drop_request()

    def receive(self) -> Iterator[News]:
        """Raises ``EOFError`` if the server has died."""
        while True:
            try:
                packet = self.socket.recv(4096)
            except BlockingIOError:
                return
            except ConnectionError:
                packet = b""
            if not packet:
                raise EOFError
            news = _NEWS.decode(packet)
            self.ready |= isinstance(news, Ready)
            if isinstance(news, Complaint):
                self.complaint = news.text
            yield news

    def close(self) -> None:
        """The server ends all its descendants when it finds the socket closed."""
        while self._queue:
            self._drop_request()
        self.socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(15 if self.ready else 0)
        self._process.kill()
        self._process.wait()

    def _drop_request(self) -> None:
        for descriptor in self._queue.popleft()[1]:
            os.close(descriptor)
