"""The processes that the fork server has made for this launcher."""

import itertools
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from paft.launch import kin
from paft.launch.forking import Ended, Fork, Forked, ForkServer, HealthCheck, Paused, Script, Signal
from paft.launch.loop import Loop
from paft.launch.machine import Machine
from paft.launch.options import LaunchError, Options


@dataclass
class Process:
    key: int
    slot: str
    on_end: Callable[[int], None]
    pid: int | None = None
    stopped_at: float | None = None


class Processes:
    """Starts the fork server again if it dies, which takes its children with it."""

    def __init__(self, options: Options, machine: Machine, loop: Loop) -> None:
        self._options, self._machine, self._loop = options, machine, loop
        self._living: dict[int, Process] = {}
        self._keys = itertools.count()
        self._start_server()

    @property
    def ready(self) -> bool:
        return self._server.ready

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
        process = Process(next(self._keys), environment["PAFT_SLOT"], on_end)
        self._living[process.key] = process
        self._server.send(Fork(process.key, task, environment), descriptors)
        return process

    def signal(self, process: Process, number: int) -> None:
        # Only the parent can be sure that a pid is still its child's.
        if process.key in self._living:
            self._server.send(Signal(process.key, number))

    def flush(self) -> None:
        self._server.flush()

    def close(self) -> None:
        self._loop.forget(self._server.socket.fileno())
        self._server.close()
        self._living = {}

    def _start_server(self) -> None:
        options, machine = self._options, self._machine
        self._server = ForkServer(
            machine.scratch, options.preload, options.command, machine.environment()
        )
        self._loop.watch(self._server.socket.fileno(), self._hear)

    def _hear(self) -> None:
        try:
            for news in self._server.receive():
                if isinstance(news, Forked):
                    self._living[news.key].pid = news.pid
                elif isinstance(news, Paused):
                    self._living[news.key].stopped_at = self._loop.now if news.stopped else None
                elif isinstance(news, Ended):
                    self._living.pop(news.key).on_end(news.code)
        except EOFError:
            self._replace_server()
        self._server.flush()

    def _replace_server(self) -> None:
        if not self._server.ready:
            raise LaunchError(self._server.complaint or "the fork server could not start.")
        dead = self._living
        self.close()
        for process in dead.values():
            if process.pid:
                kin.signal_group(process.pid, signal.SIGKILL)
            process.on_end(-signal.SIGKILL)
        self._start_server()
