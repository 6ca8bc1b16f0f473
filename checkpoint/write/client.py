"""The worker's handle on its writer, which is started when needed and again if it dies."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from importlib.machinery import PathFinder

import msgspec
import psutil
from fsspec.implementations.memory import MemoryFileSystem

from .. import service, timing
from ..errors import BehindError, CheckpointError, OvertakenError, VanishedError
from ..service import MessageSocket, Reply
from ..store.storage import Storage
from .saver import WriterSettings

_ERRORS = {kind.__name__: kind for kind in (OvertakenError, VanishedError)}
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}  # numpy would start a thread for every core.


class Writer:
    """One thread makes all requests. The kernel kills the writer process if that thread ends.

    During a request that thread calls `watch` often, with whether the writer has made progress.
    Every failure is a `CheckpointError`.
    """

    def __init__(
        self,
        storage: Storage,
        settings: WriterSettings,
        watch: Callable[[bool], None] = lambda progress: None,
    ) -> None:
        self._storage = storage
        self.settings = settings
        self._watch = watch
        self._channel: MessageSocket | None = None
        self._runner: psutil.Process | threading.Thread | None = None
        self._interrupted = False
        self._pid = os.getpid()
        self._silent = self._stopped = 0  # In polls.

    def start(self) -> None:
        """Start it ahead of need. If that fails, the first request tries again and says why."""
        try:
            self._connect()
        except Exception:
            self.stop()

    def interrupt(self) -> None:
        """From any thread: fail the request in progress and all later ones."""
        self._interrupted = True
        # A forked child shares the socket, and must not hang it up when it leaves a `with` block.
        if (channel := self._channel) is not None and os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)

    def stop(self) -> None:
        channel, runner = self._channel, self._runner
        self._channel = self._runner = None
        if channel is not None:
            with channel.socket, contextlib.suppress(OSError):
                channel.socket.shutdown(socket.SHUT_RDWR)
        if isinstance(runner, psutil.Process):
            with contextlib.suppress(psutil.Error):  # It may be gone, or stuck in the kernel.
                runner.kill()
                runner.wait(timing.WRITER_EXIT)
        elif runner is not None:
            runner.join(timing.WRITER_EXIT)

    def _connect(self) -> MessageSocket:
        if self._channel is not None and self._status() != psutil.STATUS_DEAD:
            return self._channel
        self.stop()
        start = _start_message(self._storage, self.settings)
        ours, theirs = socket.socketpair()
        ours.settimeout(timing.WRITER_POLL)
        theirs.settimeout(None)
        self._channel = MessageSocket(ours, self._idle)
        with theirs:
            if start is None:
                arguments = (MessageSocket(theirs.dup()), self._storage, self.settings)
                thread = threading.Thread(
                    target=service.serve, args=arguments, name="paft-writer", daemon=True
                )
                thread.start()
                self._runner = thread
            else:
                self._runner = _spawn(theirs.fileno())
                self._channel.send(start)
        return self._channel

    def request(self, request: service.Request, descriptor: int | None = None) -> Reply:
        """Wait until it is done: for a `Save`, until the checkpoint is durable."""
        self._silent = self._stopped = 0
        try:
            channel = self._connect()
            if self._interrupted:
                raise ConnectionAbortedError
            channel.send(request, descriptor)
            reply: Reply
            while (reply := channel.receive(Reply)[0]).kind in ("working", "waiting"):
                self._silent = self._stopped = 0
                self._watch(reply.kind == "working")
        except Exception as error:
            self.stop()
            if isinstance(error, ConnectionError):
                cause = "died; the next save starts another"
            else:
                cause = str(error) if isinstance(error, CheckpointError) else f"failed: {error!r}"
            raise CheckpointError(f"the checkpoint writer {cause}") from None
        if reply.kind == "behind":
            raise BehindError(reply.text, reply.number)
        if reply.kind != "done":
            raise _ERRORS.get(reply.error, CheckpointError)(reply.text)
        return reply

    def _idle(self) -> None:
        status = self._status()
        # A forked child may hold the writer's end of the socket, and then that never closes.
        if status == psutil.STATUS_DEAD:
            raise ConnectionResetError
        self._silent += 1
        self._stopped = self._stopped + 1 if status == psutil.STATUS_STOPPED else 0
        if self._stopped * timing.WRITER_POLL >= timing.WRITER_STOPPED:
            raise CheckpointError("was stopped by a signal; the next save starts another")
        if self._silent * timing.WRITER_POLL >= (limit := timing.WRITER_SILENCE):
            raise CheckpointError(f"got no answer from {self._storage} for {limit:.0f} s")
        self._watch(False)

    def _status(self) -> str:
        runner = self._runner
        if isinstance(runner, threading.Thread) and runner.is_alive():
            return psutil.STATUS_RUNNING
        with contextlib.suppress(psutil.NoSuchProcess):
            if isinstance(runner, psutil.Process) and runner.is_running():
                status: str = runner.status()
                return psutil.STATUS_DEAD if status == psutil.STATUS_ZOMBIE else status
        return psutil.STATUS_DEAD


def _spawn(descriptor: int) -> psutil.Process:
    """`Popen` would wait for a pipe to close, which a child that another thread forks may hold."""
    inherited = []
    for number in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if number > 2 and number != descriptor and os.get_inheritable(number):
                inherited.append(number)
    target = 4 if descriptor == 3 else 3
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-Pm", service.__name__, str(target), str(os.getpid())],
        {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **_ONE_THREAD},
        file_actions=[
            *((os.POSIX_SPAWN_CLOSE, number) for number in inherited),
            (os.POSIX_SPAWN_DUP2, descriptor, target),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        ],
        setpgroup=0,  # Ctrl-C is the worker's to handle.
        setsigmask=service.IGNORED_SIGNALS,
    )
    return psutil.Process(pid)


def _start_message(storage: Storage, settings: WriterSettings) -> service.Start | None:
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
