"""The launcher's end of the fork server, and the messages between the two."""

import contextlib
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from paft.launch.workers.process_tree import is_stopped, python

PACKET_BYTES = 1 << 17
MOST_DESCRIPTORS = 6


class Script(msgspec.Struct, tag=True):
    """Comes with descriptors: stdout, stderr, the channel, files for its progress and its
    stacks, and for rank 0 perhaps a listener."""

    spec: bytes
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


class Ping(msgspec.Struct, tag=True):
    """Asks for a ``Serving``."""


class Serving(msgspec.Struct, tag=True):
    """The imports are done."""


class Complaint(msgspec.Struct, tag=True):
    """An import failed, and the server exits."""

    text: str


class Delayed(msgspec.Struct, tag=True):
    """A fork failed, and will be tried until it works."""

    text: str


class Forked(msgspec.Struct, tag=True):
    key: int
    pid: int


class Paused(msgspec.Struct, tag=True):
    key: int
    stopped: bool


class Reaped(msgspec.Struct, tag=True):
    key: int
    code: int  # negative for a signal


ToServer = Fork | Signal | Ping
FromServer = Serving | Complaint | Delayed | Forked | Paused | Reaped

_REPLIES: msgspec.msgpack.Decoder[FromServer] = msgspec.msgpack.Decoder(FromServer)


class ForkServer:
    """Never blocks: requests queue up while the server imports or forks."""

    def __init__(
        self,
        scratch: Path,
        preload: Sequence[str],
        argv: Sequence[str],
        environment: dict[str, str],
        sources: int,
        output: tuple[int, int],
    ) -> None:
        self.socket, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        self.ready = False
        self.complaint = ""
        self._queue: deque[tuple[bytes, Sequence[int]]] = deque()
        arguments = [str(far.fileno()), str(sources), str(scratch), ",".join(preload), *argv]
        with far, contextlib.ExitStack() as undo:
            undo.enter_context(self.socket)
            # In a session of its own it outlives a kill of the launcher's group, and cleans up.
            self._process = subprocess.Popen(
                [*python("paft.launch.forkserver"), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                pass_fds=[far.fileno(), sources],
                env=environment,
                start_new_session=True,
            )
            undo.pop_all()

    @property
    def stopped(self) -> bool:
        return is_stopped(self._process.pid)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def send(self, request: ToServer, descriptors: Sequence[int] = ()) -> None:
        """Takes over ``descriptors``, and closes them once they are sent."""
        self._queue.append((msgspec.msgpack.encode(request), descriptors))
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # it is full or dead, or the kernel is short of memory
            while self._queue:
                packet, descriptors = self._queue[0]
                socket.send_fds(self.socket, [packet], descriptors)
                self._drop_request()

    def receive(self) -> Iterator[FromServer]:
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
            reply = _REPLIES.decode(packet)
            self.ready |= isinstance(reply, Serving)
            if isinstance(reply, Complaint):
                self.complaint = reply.text
            yield reply

    def close(self) -> None:
        """The server ends all its descendants when it finds the socket closed."""
        self.socket.close()
        self.resume()
        self.end(15 if self.ready else 0)

    def end(self, patience: float) -> int:
        """Kill it, before it can take the launcher for dead and clean up. Returns its exit code."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        while self._queue:
            self._drop_request()
        self.socket.close()
        return self._process.wait()

    def _drop_request(self) -> None:
        for descriptor in self._queue.popleft()[1]:
            os.close(descriptor)
