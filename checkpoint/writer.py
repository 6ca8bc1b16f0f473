"""The worker's handle on its writer, which is started when needed and again if it dies."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from importlib.machinery import PathFinder

import msgspec
from fsspec.implementations.memory import MemoryFileSystem

from . import service
from .errors import BehindError, CheckpointError, OvertakenError
from .format import Name
from .saver import Save, Settings
from .service import Reply
from .storage import Storage

SILENT_SECONDS = 600.0


class Writer:
    """One thread makes all requests. The kernel kills the writer process if that thread ends."""

    def __init__(self, storage: Storage, settings: Settings) -> None:
        self._storage = storage
        self._settings = settings
        self._channel: socket.socket | None = None
        self._runner: subprocess.Popen[bytes] | threading.Thread | None = None
        self._interrupted = False

    def save(self, request: Save, descriptor: int) -> int:
        """Wait until the checkpoint is durable, and give the bytes that this rank wrote."""
        return self._request(request, descriptor)

    def prune(self) -> None:
        self._request(service.Prune())

    def announce(self, name: Name) -> None:
        self._request(service.Announce(name))

    def start(self) -> socket.socket:
        if isinstance(self._runner, subprocess.Popen) and self._runner.poll() is not None:
            self.stop()
        if self._channel is not None:
            return self._channel
        ours, theirs = socket.socketpair()
        ours.settimeout(SILENT_SECONDS)
        theirs.settimeout(None)
        self._channel = ours
        start = _start_message(self._storage, self._settings)
        if start is None:
            arguments = (theirs, self._storage, self._settings)
            self._runner = threading.Thread(
                target=service.serve, args=arguments, name="paft-writer", daemon=True
            )
            self._runner.start()
            return ours
        with theirs:
            self._runner = subprocess.Popen(
                [sys.executable, "-Pm", service.__name__, str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **_ONE_THREAD},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is the worker's to handle.
            )
        service.send(ours, start)
        return ours

    def interrupt(self) -> None:
        """From any thread: fail the request in progress and all later ones."""
        self._interrupted = True
        if (channel := self._channel) is not None:
            with contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        channel, runner = self._channel, self._runner
        self._channel = self._runner = None
        if channel is not None:
            with channel, contextlib.suppress(OSError):
                channel.shutdown(socket.SHUT_RDWR)
        if isinstance(runner, subprocess.Popen):
            runner.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
                runner.wait(10)
        elif runner is not None:
            runner.join(10)

    def _request(self, request: object, descriptor: int | None = None) -> int:
        try:
            channel = self.start()
            if self._interrupted:
                raise ConnectionAbortedError
            service.send(channel, request, descriptor)
            while (reply := service.receive(channel, Reply)[0]).kind == "working":
                pass
        except OSError as error:
            self.stop()
            if isinstance(error, TimeoutError):
                cause = f"got no answer from {self._storage} for {SILENT_SECONDS:.0f} s"
            elif isinstance(error, ConnectionError):
                cause = "died; the next save starts another"
            else:
                cause = f"could not start: {error}"
            raise CheckpointError(f"the checkpoint writer {cause}") from None
        if reply.kind == "behind":
            raise BehindError(reply.text, reply.number)
        if reply.kind != "done":
            raise (OvertakenError if reply.kind == "overtaken" else CheckpointError)(reply.text)
        return int(reply.number)


_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # numpy would start a thread for every core.


def _start_message(storage: Storage, settings: Settings) -> service.Start | None:
    """None if another process could not reach this storage, so that a thread must write it."""
    kind = type(storage.filesystem)
    importable = (
        kind.__module__ != "__main__"
        and kind.__qualname__ == kind.__name__
        and PathFinder.find_spec(kind.__module__.partition(".")[0]) is not None
    )
    if issubclass(kind, MemoryFileSystem) or "memory://" in storage.url or not importable:
        return None
    try:
        if msgspec.json.decode(msgspec.json.encode(storage.options)) != storage.options:
            return None
    except TypeError:  # The options hold a live object, such as a session.
        return None
    protocol, separator, _ = storage.url.partition("://")
    plain = separator and "::" not in protocol
    filesystems = {protocol: f"{kind.__module__}.{kind.__name__}"} if plain else {}
    return service.Start(storage.url, storage.options, filesystems, settings)
