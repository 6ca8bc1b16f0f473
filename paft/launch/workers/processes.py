"""The processes that the fork server has made for this launcher."""

import itertools
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paft.launch.backoff import STOPPED_AFTER, STUCK_AFTER, Backoff, ending
from paft.launch.host.machine import Machine
from paft.launch.loop import Loop
from paft.launch.options import LaunchError, Options
from paft.launch.output.terminal import Terminal
from paft.launch.workers import process_tree
from paft.launch.workers.forking import (
    Delayed,
    Fork,
    Forked,
    ForkServer,
    HealthCheck,
    Paused,
    Ping,
    Reaped,
    Script,
    Signal,
)
from paft.system.shortage import is_shortage, summary
from paft.system.sources import Sources

FROZEN_AFTER = 1.5  # seconds for which a worker or a check may be stopped
_PING_INTERVAL = 1.0


@dataclass
class Process:
    key: int
    slot: str
    on_end: Callable[[int], None]
    pid: int | None = None
    stopped_at: float | None = None


class Processes:
    """Starts the fork server again if it dies, which takes its children with it."""

    def __init__(
        self, options: Options, machine: Machine, sources: Sources, loop: Loop, terminal: Terminal
    ) -> None:
        self._options, self._machine, self._sources = options, machine, sources
        self._loop, self._terminal = loop, terminal
        self._living: dict[int, Process] = {}
        self._keys = itertools.count()
        self._backoff = Backoff("the fork server", options.settings.start_timeout, terminal.say)
        self._server: ForkServer | None = None
        self._heard = self._pinged = self._ran = 0.0
        self.tend()

    @property
    def ready(self) -> bool:
        return self._server is not None and self._server.ready

    def occupied(self) -> set[str]:
        """The slots on which something still runs, and so may hold the device's memory."""
        return {process.slot for process in self._living.values()}

    def fork(
        self,
        task: Script | HealthCheck,
        environment: dict[str, str],
        descriptors: Sequence[int],
        on_end: Callable[[int], None],
    ) -> Process:
        assert self._server
        process = Process(next(self._keys), environment["PAFT_SLOT"], on_end)
        self._living[process.key] = process
        self._server.send(Fork(process.key, task, environment), descriptors)
        return process

    def signal(self, process: Process, number: int) -> None:
        # Only the parent can be sure that a pid is still its child's.
        if self._server and process.key in self._living:
            self._server.send(Signal(process.key, number))

    def tend(self) -> None:
        """See that a fork server runs and answers."""
        server, now = self._server, self._loop.now
        if not server:
            if now >= self._backoff.due:
                self._start_server()
            return
        if not server.stopped:
            self._ran = now
        elif now - self._ran > STOPPED_AFTER:
            server.resume()  # to replace it would cost every worker
        if server.ready and now - self._heard > STUCK_AFTER:
            self._replace_server(server, f"no answer for {STUCK_AFTER:g} s")
        elif server.ready and now - self._pinged > _PING_INTERVAL:
            self._pinged = now
            server.send(Ping())
        else:
            server.flush()

    def close(self) -> None:
        if self._server:
            self._loop.forget(self._server.socket.fileno())
            self._server.close()
        self._server, self._living = None, {}

    def _start_server(self) -> None:
        options, machine = self._options, self._machine
        try:
            self._server = ForkServer(
                machine.scratch,
                options.preload,
                options.command,
                machine.environment(),
                self._sources.descriptor,
                self._terminal.inlets,
            )
        except OSError as error:
            self._backoff.failed(summary(error), self._loop.now)
        else:
            self._loop.watch(self._server.socket.fileno(), self._hear)

    def _hear(self) -> None:
        assert self._server
        self._heard = self._loop.now
        try:
            for reply in self._server.receive():
                if isinstance(reply, Forked):
                    self._living[reply.key].pid = reply.pid
                elif isinstance(reply, Paused):
                    self._living[reply.key].stopped_at = self._loop.now if reply.stopped else None
                elif isinstance(reply, Reaped):
                    self._living.pop(reply.key).on_end(reply.code)
                elif isinstance(reply, Delayed):
                    self._terminal.say(f"cannot fork a worker ({reply.text}); waiting")
        except EOFError:
            self._replace_server(self._server)
        else:
            self._server.flush()

    def _replace_server(self, server: ForkServer, why: str = "") -> None:
        dead, self._living, self._server = self._living, {}, None
        self._loop.forget(server.socket.fileno())
        code = server.end(0 if why else 0.5)  # its socket closes just before its code is known
        why = why or server.complaint or ending(code)
        for process in dead.values():
            if process.pid:
                process_tree.signal_group(process.pid, signal.SIGKILL)
            process.on_end(-signal.SIGKILL)
        if server.ready:
            self._backoff.worked()
            self._terminal.say(f"the fork server is lost ({why}); starting another")
        elif server.complaint and not self._backoff.proven and not is_shortage(why):
            raise LaunchError(why)
        else:
            self._backoff.failed(why, self._loop.now)
