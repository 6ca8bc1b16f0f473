"""The launcher of one host: it reports to the supervisor and follows its orders."""

import contextlib
import os
import secrets
import signal
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from paft.control import sockets
from paft.events import Event
from paft.fleet.messages import (
    HEARTBEAT,
    PREEMPTED,
    Action,
    FromSupervisor,
    News,
    Orders,
    Report,
    Verdict,
)
from paft.launch import kin, run_dir
from paft.launch.checks import Checks
from paft.launch.coordinator import CoordinatorProcess
from paft.launch.crew import Crew
from paft.launch.loop import TICK, Loop
from paft.launch.machine import Machine
from paft.launch.options import LaunchError, Options
from paft.launch.probes import Prober
from paft.launch.processes import Processes
from paft.launch.sabotage import Saboteur
from paft.launch.terminal import Terminal

INTERRUPTED = 130
_MISSED_AFTER = 10.0  # seconds without the coordinator, before the terminal says so
_FAREWELL = 3.0  # seconds for the coordinator to hear that this host has gone
_DECODER: msgspec.msgpack.Decoder[FromSupervisor] = msgspec.msgpack.Decoder(FromSupervisor)

Describe = Callable[[Event], str | None]
Companion = Callable[[Path], contextlib.AbstractContextManager[object]]


def launch(options: Options, describe: Describe, companion: Companion | None = None) -> int:
    """Run this host's part of a job, and return the exit code. It takes over the process.

    ``companion`` is entered with the run directory, and lasts as long as the run.
    """
    options.check()
    with contextlib.ExitStack() as stack:
        launcher = _Launcher(options, describe, stack)
        if companion and launcher.run_dir:
            stack.enter_context(companion(launcher.run_dir))
        return launcher.run()


class _Launcher:
    def __init__(self, options: Options, describe: Describe, stack: contextlib.ExitStack) -> None:
        self._options, self._describe = options, describe
        self._verdict: Verdict | None = None
        self._leaving_since: float | None = None
        self._orders = Orders(epoch=0)
        self._acted: set[int] = set()
        self._heard, self._reported = 0.0, -HEARTBEAT
        self._changed = self._missed = False

        self._loop = Loop()
        stack.callback(self._loop.close)
        self._catch_signals()
        self._terminal = Terminal()
        stack.callback(self._close_terminal)
        self._coordinator = None
        self._address = options.address
        if options.coordinates:
            self._coordinator = CoordinatorProcess(options.address)
            self._address = self._coordinator.address
        context: sockets.Context = zmq.Context()
        stack.callback(context.destroy)
        identity = f"host:{options.host}:{secrets.token_hex(8)}"
        self._socket = sockets.connect(context, self._address, identity)

        self.run_dir = None
        if options.coordinates or options.run_dir:
            self.run_dir = run_dir.create(options.run_dir)
        if self._coordinator and self.run_dir:
            stack.enter_context(run_dir.claim(self.run_dir, options))
        self._machine = Machine(options)
        stack.callback(self._machine.close)
        kin.adopt_orphans()
        stack.callback(kin.end_descendants)
        if self._coordinator:
            stack.callback(self._coordinator.close)
        self._processes = Processes(options, self._machine, self._loop)
        stack.callback(self._processes.close)
        self._crew = Crew(options, self._machine, self._processes, self._loop, self._terminal)
        self._checks = Checks(options.health_check, self._machine, self._processes, self._loop)
        self._prober = Prober(self._machine.address, self._loop)
        stack.callback(self._prober.close)
        self._saboteur = Saboteur(self._crew, self._machine.memory, self._loop)
        stack.callback(self._saboteur.close)

    def run(self) -> int:
        if self.run_dir and not self._options.neighbour:
            self._terminal.say(f"run directory {self.run_dir}")
        try:
            while not self._verdict:
                self._turn()
        except LaunchError as error:
            self._verdict = Verdict(1, str(error))
        verdict = self._verdict
        self._processes.close()
        for worker in self._crew.workers():
            worker.drain()
        self._say_farewell()
        if not (self._options.neighbour and verdict == self._orders.verdict and verdict.code != 2):
            if verdict.detail:
                self._terminal.show_once(verdict.detail)
            if verdict.text:
                self._terminal.say(verdict.text)
        return verdict.code

    def _turn(self) -> None:
        if self._coordinator and self.run_dir:
            self._coordinator.tend(self.run_dir, self._heard, self._loop.now)
        self._loop.turn(self._socket)
        self._receive()
        self._obey()
        if not any(worker.saving_stack for worker in self._crew.workers()):
            self._verdict = self._verdict or self._orders.verdict
        if self._verdict:
            return
        self._keep_time()
        sources = (self._crew, self._checks, self._prober)
        changed = self._changed or any(source.changed for source in sources)
        if changed or self._loop.now - self._reported >= HEARTBEAT:
            self._crew.changed = self._checks.changed = self._prober.changed = False
            self._changed = not self._report()

    def _receive(self) -> None:
        while self._socket.poll(0):
            try:
                message = _DECODER.decode(self._socket.recv())
            except msgspec.DecodeError:
                continue
            if isinstance(message, News):
                if line := self._describe(message.event):
                    self._terminal.say(line)
            elif isinstance(message, Orders) and message.epoch >= self._orders.epoch:
                self._heard, self._missed = self._loop.now, False
                self._orders = self._orders if self._orders.verdict else message

    def _obey(self) -> None:
        orders = self._orders
        if not orders.epoch or (orders.verdict and not orders.actions):
            return
        if not self.run_dir:
            self.run_dir = run_dir.create(Path(orders.run_dir) if orders.run_dir else None)
        self._acted &= {action.id for action in orders.actions}
        for action in orders.actions:
            if action.id not in self._acted:
                self._acted.add(action.id)
                self._changed = True
                self._act(action)
        self._crew.match(orders.assignments, self._address, self.run_dir / "workers")
        self._checks.match(orders.checks, self.run_dir / "workers")
        self._prober.match(orders.probes)
        self._processes.flush()

    def _act(self, action: Action) -> None:
        if action.fault:
            coordinator = self._coordinator.pid if self._coordinator else 0
            try:
                self._saboteur.strike(action.fault, action.life, action.rank, coordinator)
            except OSError as error:
                self._terminal.say(f"--inject {action.fault.text} did nothing: {error}")
            return
        for worker in self._crew.workers(action.life, action.rank):
            if action.release:
                worker.release(action.serial, action.release)
            else:
                worker.end(save_stack=True)

    def _keep_time(self) -> None:
        now, options = self._loop.now, self._options
        if self._leaving_since is not None:
            if not self._orders.epoch:
                self._verdict = Verdict(PREEMPTED, "preempted before the first step")
            elif now - self._leaving_since > options.grace:
                text = f"preempted; ended by force after {options.grace:g} s (--grace)"
                self._verdict = Verdict(PREEMPTED, text)
        missed = f"the coordinator at {self._address} does not answer"
        if now - self._heard > options.settings.start_timeout and not self._coordinator:
            raise LaunchError(f"{missed}; is it running, with the same {sockets.SECRET_VARIABLE}?")
        if now - self._heard > _MISSED_AFTER and not self._missed:
            self._missed = True
            self._terminal.say(f"{missed}; waiting")
        if self._missed and self._orders.epoch and self.run_dir:
            self._verdict = self._verdict or run_dir.verdict(self.run_dir)  # it was given unheard

    def _report(self) -> bool:
        options = self._options
        self._reported = self._loop.now
        report = Report(
            host=options.host,
            name=self._machine.name,
            settings=options.settings,
            command=options.command,
            run_dir=str(self.run_dir) if self._coordinator else None,
            address=self._prober.address,
            wants_events=not options.neighbour,
            running=self._crew.running(),
            exited=self._crew.exited(),
            meetings=self._crew.meetings(),
            checked=self._checks.results,
            probed=self._prober.results,
            acted=tuple(self._acted),
            leaving=self._leaving_since is not None,
            gone=self._verdict,
        )
        return sockets.offer(self._socket, msgspec.msgpack.encode(report))

    def _say_farewell(self) -> None:
        """The coordinator, if it is this launcher's, first tells the other hosts."""
        deadline = self._loop.now + _FAREWELL
        while self._orders.epoch and self._loop.now < deadline:
            sent = self._report()
            if sent and not self._coordinator:
                self._socket.close(linger=1000)
                return
            if self._coordinator and self._coordinator.finished:
                return
            self._loop.turn(self._socket, TICK / 5)
            self._receive()

    def _catch_signals(self) -> None:
        def interrupt(*_: object) -> None:
            self._verdict = self._verdict or Verdict(INTERRUPTED, "interrupted")

        def preempt(*_: object) -> None:
            if self._leaving_since is None:
                self._leaving_since, self._changed = self._loop.now, True

        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, preempt)
        # The end of the coordinator wakes the loop, like any signal.
        signal.signal(signal.SIGCHLD, lambda *_: None)
        bell, clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(clapper, warn_on_full_buffer=False)
        self._loop.watch(bell, lambda: _empty(bell))

    def _close_terminal(self) -> None:
        hurried = self._verdict is None or self._verdict.code in (INTERRUPTED, PREEMPTED)
        self._terminal.close(2.0 if hurried else self._options.settings.start_timeout)


def _empty(pipe: int) -> None:
    with contextlib.suppress(BlockingIOError):
        os.read(pipe, 4096)
