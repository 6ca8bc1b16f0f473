"""The writer: it serves one worker's requests over a socket. As a process, it has no torch."""

import contextlib
import ctypes
import mmap
import os
import signal
import socket
import sys
from typing import Any, Literal

import fsspec
import msgspec
import numpy as np

from .codec import Bytes
from .errors import BehindError, CheckpointError, OvertakenError
from .format import Name
from .saver import Save, Saver, Settings
from .storage import Storage

_PR_SET_PDEATHSIG = 1


class Start(msgspec.Struct, frozen=True):
    url: str
    options: dict[str, Any]
    filesystems: dict[str, str]  # A protocol may have been registered in the worker alone.
    settings: Settings


class Prune(msgspec.Struct, frozen=True, tag=True):
    pass


class Announce(msgspec.Struct, frozen=True, tag=True):
    name: Name


class Reply(msgspec.Struct, frozen=True):
    kind: Literal["working", "done", "failed", "overtaken", "behind"]
    text: str = ""
    number: int = 0  # The bytes written, or the step that another rank has reached.


def send(channel: socket.socket, message: object, descriptor: int | None = None) -> None:
    data = msgspec.json.encode(message)
    descriptors = [] if descriptor is None else [descriptor]
    socket.send_fds(channel, [len(data).to_bytes(8, "little")], descriptors, socket.MSG_NOSIGNAL)
    channel.sendall(data, socket.MSG_NOSIGNAL)


def receive(channel: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(channel, 8, 1)
    if len(header) < 8:
        raise ConnectionResetError
    data = bytearray(int.from_bytes(header, "little"))
    rest = memoryview(data)
    while rest:
        if not (count := channel.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return msgspec.json.decode(data, type=kind), descriptors


def serve(channel: socket.socket, storage: Storage, settings: Settings) -> None:
    """Answer requests until the worker hangs up."""
    saver = Saver(storage, settings, lambda: send(channel, Reply("working")))
    mapped: dict[int, Bytes] = {}
    with channel, contextlib.closing(saver), contextlib.suppress(ConnectionError):
        while True:
            request, descriptors = receive(channel, Save | Prune | Announce)
            reply = Reply("done")
            try:
                if isinstance(request, Save):
                    reply = Reply("done", number=saver.save(request, _map(descriptors[0], mapped)))
                elif isinstance(request, Announce):
                    saver.announce(request.name)
                else:
                    saver.prune()
            except BehindError as error:
                reply = Reply("behind", str(error), error.step)
            except OvertakenError as error:
                reply = Reply("overtaken", str(error))
            except CheckpointError as error:
                reply = Reply("failed", str(error))
            send(channel, reply)


def _map(descriptor: int, mapped: dict[int, Bytes]) -> Bytes:
    """Map a staging buffer, or reuse its mapping if it has not grown."""
    with open(descriptor, "rb") as file:
        status = os.fstat(file.fileno())
        if len(mapped.get(status.st_ino, ())) != status.st_size:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            memory = mmap.mmap(file.fileno(), status.st_size, flags, mmap.PROT_READ)
            mapped[status.st_ino] = np.frombuffer(memory, np.uint8)
    return mapped[status.st_ino]


def main() -> None:
    descriptor, worker = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != worker:
        return
    # A preempted worker still needs its writer, for the last checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(5)
    channel = socket.socket(fileno=descriptor)
    start, _ = receive(channel, Start)
    for protocol, path in start.filesystems.items():
        fsspec.register_implementation(protocol, path, clobber=True)
    serve(channel, Storage(start.url, start.options), start.settings)


if __name__ == "__main__":
    main()
