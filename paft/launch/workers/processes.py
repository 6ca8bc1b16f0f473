"""The processes that the fork server has made for this launcher."""

import itertools
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import msgspec

from paft.launch.backoff import Backoff, ending
from paft.launch.host.machine import Machine
from paft.launch.loop import Loop
from paft.launch.options import LaunchError, Options
from paft.launch.output import Terminal
from paft.launch.workers import forking, process_tree
from paft.system.shortage import is_shortage, summary
from paft.system.sources import Sources
from paft.timing import FORK_SERVER_PING, STOPPED_AFTER, STUCK_AFTER

_REPLIES: msgspec.msgpack.Decoder[forking.FromServer] = msgspec.msgpack.Decoder(forking.FromServer)


@dataclass
class Process:
    key: int
    slot: str
    on_end: Callable[[int], None]
    pid: int | None = None
    stopped_at: float | None = None


class Processes:
    """Starts the fork server again if it dies, which takes its children with it.

    It never blocks: requests queue up while the server imports or forks.
    """

    def __init__(
        self, options: Options, machine: Machine, sources: Sources, loop: Loop, terminal: Terminal
    ) -> None:
        self._options, self._machine, self._sources = options, machine, sources
        self._loop, self._terminal = loop, terminal
        self._living: dict[int, Process] = {}
        self._keys = itertools.count()
        self._backoff = Backoff("the fork server", options.settings.start_timeout, terminal.say)
        self._server: subprocess.Popen[bytes] | None = None
        self._queue: deque[tuple[bytes, Sequence[int]]] = deque()
        self._heard = self._pinged = self._ran = 0.0
        self.ready, self._complaint = False, ""
        self.tend()

    def occupied(self) -> set[str]:
        """Return the slots on which a process still runs, and may hold the device's memory."""
        return {process.slot for process in self._living.values()}

    def fork(
        self,
        program: forking.Script | forking.HealthCheck,
        environment: dict[str, str],
        descriptors: Sequence[int],
        on_end: Callable[[int], None],
    ) -> Process:
        """Takes over ``descriptors``, and closes them once they are sent."""
        process = Process(next(self._keys), environment["PAFT_SLOT"], on_end)
        self._living[process.key] = process
        self._send(forking.Fork(process.key, program, environment), descriptors)
        return process

    def signal(self, process: Process, number: int) -> None:
        # Only the parent can be sure that a pid is still its child's.
        if process.key in self._living:
            self._send(forking.Signal(process.key, number))

    def tend(self) -> None:
        """See that a fork server runs and answers."""
        server, now = self._server, self._loop.now
        if not server:
            try:
                if now >= self._backoff.due:
                    self._start_server()
            except OSError as error:
                self._backoff.failed(summary(error), now)
            return
        if not process_tree.is_stopped(server.pid):
            self._ran = now
        elif now - self._ran > STOPPED_AFTER:
            server.send_signal(signal.SIGCONT)  # to replace it would cost every worker
        if self.ready and now - self._heard > STUCK_AFTER:
            self._replace_server(f"no answer for {STUCK_AFTER:g} s")
        elif self.ready and now - self._pinged > FORK_SERVER_PING:
            self._pinged = now
            self._send(forking.Ping())
        else:
            self._flush()

    def close(self) -> None:
        """Close the socket, at which the server ends all its descendants and exits."""
        if self._server:
            self._loop.forget(self._socket.fileno())
            self._socket.close()
            self._server.send_signal(signal.SIGCONT)
            self._end_server(15 if self.ready else 0)

    def _start_server(self) -> None:
        options, sources = self._options, self._sources.descriptor
        self._socket, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        words = far.fileno(), sources, self._machine.scratch, ",".join(options.preload)
        with far, ExitStack() as undo:
            undo.enter_context(self._socket).setblocking(False)
            # In a session of its own it outlives a kill of the launcher's group, and cleans up.
            self._server = process_tree.spawn(
                "paft.launch.forkserver",
                [*words, *options.command],
                self._terminal.inlets,
                [far.fileno(), sources],
                self._machine.environment(),
                None if options.debug else subprocess.DEVNULL,
            )
            undo.pop_all()
        self._loop.watch(self._socket.fileno(), self._hear)

    def _send(self, request: forking.ToServer, descriptors: Sequence[int] = ()) -> None:
        self._queue.append((msgspec.msgpack.encode(request), descriptors))
        self._flush()

    def _flush(self) -> None:
        with suppress(OSError):  # it is full or dead, or the kernel is short of memory
            while self._queue:
                packet, descriptors = self._queue[0]
                socket.send_fds(self._socket, [packet], descriptors)
                process_tree.close_all(self._queue.popleft()[1])

    def _hear(self) -> None:
        self._heard = self._loop.now
        while True:
            try:
                packet = self._socket.recv(4096)
            except BlockingIOError:
                break
            except ConnectionError:
                packet = b""
            if not packet:
                self._replace_server()
                break
            match _REPLIES.decode(packet):
                case forking.Ping():
                    self.ready = True
                case forking.Complaint(text):
                    self._complaint = text
                case forking.Delayed(text):
                    self._terminal.say(f"cannot fork a worker ({text}); waiting")
                case forking.Alive(key, pid, stopped):
                    self._living[key].pid = pid
                    self._living[key].stopped_at = self._loop.now if stopped else None
                case forking.Reaped(key, code):
                    self._living.pop(key).on_end(code)
        self._flush()

    def _replace_server(self, why: str = "") -> None:
        dead, was_ready, complaint = self._living, self.ready, self._complaint
        self._loop.forget(self._socket.fileno())
        code = self._end_server(0 if why else 0.5)  # its socket closes just before it ends
        why = why or complaint or ending(code)
        for process in dead.values():
            if process.pid:
                process_tree.signal_group(process.pid, signal.SIGKILL)
            process.on_end(-signal.SIGKILL)
        if was_ready:
            self._backoff.worked()
            self._terminal.say(f"the fork server is lost ({why}); starting another")
        elif complaint and not self._backoff.proven and not is_shortage(why):
            raise LaunchError(why)
        else:
            self._backoff.failed(why, self._loop.now)

    def _end_server(self, patience: float) -> int:
        """Kill the server before it can take the launcher for dead. Return its exit code."""
        server, self._server, self._living = self._server, None, {}
        self.ready, self._complaint = False, ""
        assert server
        with suppress(subprocess.TimeoutExpired):
            server.wait(patience)
        server.kill()
        while self._queue:
            process_tree.close_all(self._queue.popleft()[1])
        self._socket.close()
        return server.wait()
