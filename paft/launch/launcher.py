"""The launcher of one host: it reports to the supervisor and follows its orders."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path

import msgspec
import zmq

from paft.control import sockets
from paft.control.store.files import RunFolder
from paft.events import Event
from paft.faults.effects import LauncherFaults
from paft.fleet import messages
from paft.fleet.messages import PREEMPTED, ExitStatus, Orders
from paft.launch import run_dir
from paft.launch.coordinator import CoordinatorProcess
from paft.launch.host.checks import Checks, Prober
from paft.launch.host.machine import Machine
from paft.launch.loop import INTERRUPTED, Interrupts, Loop
from paft.launch.options import LaunchError, Options
from paft.launch.output import Logs, Terminal
from paft.launch.workers import process_tree
from paft.launch.workers.group import WorkerGroup
from paft.launch.workers.processes import Processes
from paft.system.sources import Sources
from paft.timing import COORDINATOR_MISSED, HOST_BEAT, LAST_REPORT_PATIENCE, TICK

_DECODER = msgspec.msgpack.Decoder(messages.FromSupervisor)

Describe = Callable[[Event], str | None]
Companion = Callable[[Path], AbstractContextManager[object]]


def launch(options: Options, describe: Describe, companion: Companion | None = None) -> int:
    """Run this host's part of a job, and return the exit code. It takes over the process.

    ``companion`` is entered with the run directory, and lasts as long as the run.
    """
    options.check()
    with ExitStack() as stack:
        launcher = _Launcher(options, describe, stack)
        if companion and launcher.run_dir:
            stack.enter_context(companion(launcher.run_dir.name))
        return launcher.run()


class _Launcher:
    def __init__(self, options: Options, describe: Describe, stack: ExitStack) -> None:
        self._options, self._describe = options, describe
        self._status: ExitStatus | None = None
        self._orders = Orders(epoch=0)
        self._acted: set[int] = set()
        self._heard, self._reported = 0.0, -HOST_BEAT
        self._stalled: tuple[str, float] | None = None  # why the coordinator is, and since when
        self._missed = self._leaving = False
        self._logs: Logs | None = None
        self.run_dir: RunFolder | None = None
        patience, hold = options.settings.start_timeout, stack.enter_context

        self._loop = hold(closing(Loop()))
        self._interrupts = hold(Interrupts(self._loop, options.grace, patience))
        self._terminal = Terminal(self._loop)
        stack.callback(self._close_output)
        self._await = partial(self._interrupts.await_room, self._terminal.say)
        self._sources = hold(closing(Sources.of(Path(options.command[0]), messages.SCRIPT)))
        self._coordinator = None
        self._address = options.address
        if options.coordinates:
            self._coordinator = CoordinatorProcess(options.address, self._terminal, patience)
            self._address = self._coordinator.address
        context = zmq.Context()
        stack.callback(context.destroy)
        self._identity = f"{messages.HOST_PREFIX}{options.host}:{secrets.token_hex(8)}"
        self._socket = sockets.connect(context, self._address, self._identity)

        if options.coordinates or options.run_dir:
            name = self._open_run_dir(options.run_dir)
            if options.coordinates:
                hold(self._await(partial(run_dir.claim, name, options)))
        self._machine: Machine = hold(closing(self._await(partial(Machine, options))))
        process_tree.adopt_orphans()
        stack.callback(process_tree.end_descendants)
        if self._coordinator:
            stack.callback(self._coordinator.close)
        machine, loop, terminal = self._machine, self._loop, self._terminal
        self._processes = hold(closing(Processes(options, machine, self._sources, loop, terminal)))
        self._group = WorkerGroup(machine, self._processes, loop, terminal)
        self._checks = Checks(options.health_check, machine, self._processes, loop)
        self._prober = hold(closing(Prober(machine.address, loop)))
        self._faults = hold(closing(LauncherFaults(machine.memory, loop.later)))

    def run(self) -> int:
        if self.run_dir and not self._options.neighbour:
            self._terminal.say(f"run directory {self.run_dir.name}")
        try:
            while not self._status:
                self._turn()
        except LaunchError as error:
            self._status = ExitStatus(1, str(error))
        status = self._status
        self._processes.close()
        for worker in self._group.workers():
            worker.drain()
        self._say_farewell()
        common = status == self._orders.exit_status and status.code != 2  # so said once a machine
        if not (common and self._options.neighbour):
            if status.detail:
                self._terminal.show_once(status.detail)
            if status.text:
                self._terminal.say(status.text)
        return status.code

    def _open_run_dir(self, name: Path | None) -> Path:
        made: Path = self._await(partial(run_dir.create, name or self._await(run_dir.fresh)))
        self.run_dir = RunFolder(made)
        self._logs = Logs(self.run_dir)
        return made

    def _turn(self) -> None:
        if self._coordinator and (folder := self.run_dir):
            times = self._heard, self._loop.now
            self._coordinator.tend(folder.name, *times, folder.descriptor, self._orders.epoch)
        self._processes.tend()
        self._loop.turn(self._socket)
        if self._interrupts.interrupted:
            self._status = ExitStatus(INTERRUPTED, "interrupted")
            return
        self._receive()
        self._obey()
        if not any(worker.saving_stack for worker in self._group.workers()):
            self._status = self._orders.exit_status
        if self._status:
            return
        self._keep_time()
        if self._loop.report_due or self._loop.now - self._reported >= HOST_BEAT:
            self._loop.report_due = not self._report()

    def _receive(self) -> None:
        while self._socket.poll(0):
            try:
                message = _DECODER.decode(self._socket.recv())
            except msgspec.DecodeError:
                continue
            if isinstance(message, messages.LoggedEvent):
                if line := self._describe(message.event):
                    self._terminal.say(line)
            elif isinstance(message, messages.Stalled):
                self._heard, self._missed = self._loop.now, False
                said, since = self._stalled or ("", self._loop.now)
                self._stalled = message.reason, since
                if message.reason != said and not self._options.neighbour:
                    self._terminal.say(f"{message.reason}; the job waits")
            elif isinstance(message, Orders) and message.epoch >= self._orders.epoch:
                self._heard, self._missed, self._stalled = self._loop.now, False, None
                self._orders = self._orders if self._orders.exit_status else message

    def _obey(self) -> None:
        orders = self._orders
        if not orders.epoch or (orders.exit_status and not orders.actions):
            return
        if not self._logs:
            self._open_run_dir(Path(orders.run_dir) if orders.run_dir else None)
        assert self._logs
        self._acted &= {action.id for action in orders.actions}
        for action in orders.actions:
            if action.id not in self._acted:
                self._acted.add(action.id)
                self._loop.report_due = True
                self._act(action)
        self._group.match(orders.assignments, self._address, self._logs)
        self._checks.match(orders.checks, self._logs)
        self._prober.match(orders.probes)
        if self._is_vouched():
            for worker in self._group.workers():
                worker.vouch()

    def _is_vouched(self) -> bool:
        """Whether all the text that has run here is known to be what other hosts run."""
        alone = self._options.settings.hosts == 1
        return alone or self._orders.vouched >= self._sources.count_used()

    def _act(self, action: messages.HostAction) -> None:
        workers = self._group.workers(action.life, action.rank)
        if fault := action.fault:
            pids = [worker.process.pid for worker in workers if not worker.exited]
            if fault.target == "coordinator":
                pids = [self._coordinator.pid] if self._coordinator else []
            try:
                self._faults.inject(fault, [pid for pid in pids if pid])
            except OSError as error:
                self._terminal.say(f"--inject {fault.text} did nothing: {error}")
            return
        for worker in workers:
            if action.release:
                worker.release(action.serial, action.release)
            else:
                worker.end(save_stack=True)

    def _keep_time(self) -> None:
        now, options = self._loop.now, self._options
        patience = options.settings.start_timeout
        if (terminated := self._interrupts.terminated_at) is not None:
            self._loop.report_due |= not self._leaving
            self._leaving = True
            if not self._orders.epoch:
                self._status = ExitStatus(PREEMPTED, "preempted before the first step")
            elif now - terminated > options.grace:
                text = f"preempted; ended by force after {options.grace:g} s (--grace)"
                self._status = ExitStatus(PREEMPTED, text)
        if self._stalled and now - self._stalled[1] > patience:
            raise LaunchError(f"{self._stalled[0]}; gave up after {patience:g} s (--start-timeout)")
        missed = f"the coordinator at {self._address} does not answer"
        if now - self._heard > patience and (not self._coordinator or self._coordinator.finished):
            raise LaunchError(f"{missed}; is it running, with the same {sockets.SECRET_VARIABLE}?")
        if now - self._heard > COORDINATOR_MISSED and not self._missed:
            self._missed = True
            self._terminal.say(f"{missed}; waiting")
        if self._missed and self.run_dir:  # it may have ended the run unheard
            self._status = self._status or run_dir.exit_status(self.run_dir, self._identity)

    def _report(self) -> bool:
        options = self._options
        self._reported = self._loop.now
        report = messages.HostReport(
            host=options.host,
            name=self._machine.name,
            settings=options.settings,
            command=options.command,
            run_dir=str(self.run_dir.name) if self._coordinator and self.run_dir else None,
            address=self._prober.address,
            wants_events=not options.neighbour,
            sources={} if self._is_vouched() else self._sources.used(),
            running=self._group.running(),
            exited=self._group.exited(),
            rendezvous=self._group.rendezvous(),
            checked=self._checks.results,
            probed=self._prober.results,
            acted=tuple(self._acted),
            leaving=self._leaving,
            gone=self._status,
        )
        return sockets.offer(self._socket, msgspec.msgpack.encode(report))

    def _say_farewell(self) -> None:
        """The coordinator, if it is this launcher's, first tells the other hosts."""
        deadline = self._loop.now + LAST_REPORT_PATIENCE
        while self._orders.epoch and self._loop.now < deadline:
            sent = self._report()
            if sent and not self._coordinator:
                self._socket.close(linger=1000)
                return
            if self._coordinator and self._coordinator.finished:
                return
            self._loop.turn(self._socket, TICK / 5)
            self._receive()

    def _close_output(self) -> None:
        hurried = self._status is None or self._status.code in (INTERRUPTED, PREEMPTED)
        patient = self._interrupts.patience(hurried=hurried)
        self._terminal.close(patient)
        if self._logs:
            self._logs.close(patient)
