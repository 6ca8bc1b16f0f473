"""The launcher of one host: it reports to the supervisor and follows its orders."""

import secrets
import shlex
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path

from paft.control import sockets
from paft.control.store.files import RunFolder
from paft.events import Event, RunEnded
from paft.faults.effects import LauncherFaults
from paft.fleet import messages
from paft.fleet.messages import PREEMPTED, RESUMES, ExitStatus, Orders
from paft.launch import hosting, run_dir, run_names, whereabouts
from paft.launch.alerts import Alerts
from paft.launch.capping import Capping
from paft.launch.coordinator import CoordinatorProcess
from paft.launch.copies import Copies
from paft.launch.election import Candidate
from paft.launch.host.checks import Checks, Prober
from paft.launch.host.machine import Machine
from paft.launch.link import Link
from paft.launch.lock import Lock
from paft.launch.loop import INTERRUPTED, Interrupts, Loop
from paft.launch.options import LaunchError, Options
from paft.launch.output import Logs, Terminal
from paft.launch.workers import process_tree
from paft.launch.workers.group import WorkerGroup
from paft.launch.workers.processes import Processes
from paft.timing import COORDINATOR_MISSED, HOST_BEAT, LAST_REPORT_PATIENCE, ORPHANED_AFTER, TICK

Describe = Callable[[Event], str | None]
Companion = Callable[[Path], AbstractContextManager[object]]


def launch(options: Options, describe: Describe, companion: Companion | None = None) -> int:
    """Run this host's part of a job, and return the exit code. It takes over the process.

    ``companion`` is entered with the run directory, and lasts as long as the run.
    """
    options.check()
    with ExitStack() as stack:
        launcher = _Launcher(hosting.signed(options), describe, stack)
        if companion and launcher.run_dir:
            stack.enter_context(companion(launcher.run_dir.name))
        return launcher.run()


class _Launcher:
    def __init__(self, options: Options, describe: Describe, stack: ExitStack) -> None:
        self._options, self._describe = options, describe
        self._status: ExitStatus | None = None
        self._acted: set[int] = set()
        self._reported = -HOST_BEAT
        self._stalled: tuple[str, float] | None = None  # why the coordinator is, and since when
        self._said, self._leaving = "", False  # about a coordinator that it waits for
        self._logs: Logs | None = None
        self.run_dir: RunFolder | None = None
        patience, hold = options.settings.start_timeout, stack.enter_context

        self._loop = hold(closing(Loop()))
        self._interrupts = hold(Interrupts(self._loop, options.grace, patience))
        self._terminal = Terminal(self._loop)
        stack.callback(self._close_output)
        self._await = partial(self._interrupts.await_room, self._terminal.say)
        self._sources = hold(closing(options.sources()))
        self._link, ip = self._connect(stack)
        self._names = run_names.propose(self.run_dir and self.run_dir.name, options.command)
        self._machine: Machine = hold(closing(self._await(partial(Machine, options, ip))))
        self._machine.run = self._names  # for events that come before the first orders
        self._capping = hold(closing(Capping(options, self._machine.memory, self._terminal.say)))
        process_tree.adopt_orphans()
        stack.callback(process_tree.end_descendants)
        self._alerts = None
        if options.on_event:
            self._alerts = Alerts(options.on_event, self._terminal.inlets[1])
            stack.callback(self._close_alerts)
        if self._link.coordinator:
            stack.callback(self._link.coordinator.close)
        machine, loop, terminal = self._machine, self._loop, self._terminal
        self._processes = hold(closing(Processes(options, machine, self._sources, loop, terminal)))
        self._group = WorkerGroup(machine, self._processes, loop, terminal, self._link.directions)
        self._checks = Checks(options.health_check, machine, self._processes, loop)
        self._prober = hold(closing(Prober(machine.address, loop)))
        self._copies: Copies | None = None
        if not options.settings.alone:
            self._copies = hold(
                closing(Copies(machine, options.settings.layout.replica_size, loop))
            )
        self._faults = hold(closing(LauncherFaults(machine.memory, loop.later)))

    @property
    def _orders(self) -> Orders:
        return self._link.orders

    def run(self) -> int:
        if self.run_dir and not self._options.neighbour:
            self._terminal.say(f"run directory {self.run_dir.name}")
        try:
            while not self._status:
                self._turn()
        except LaunchError as error:
            self._status = ExitStatus(error.code, str(error))
        status = self._status
        self._processes.close()
        for worker in self._group.workers():
            worker.drain()
        self._say_farewell()
        own = self._link.coordinator
        if self._options.etcd and self.run_dir and own and own.claim and not own.running:
            run_dir.fetch_log(self.run_dir.name, self._options.etcd)
        if self.run_dir and not status.code and self._machine.run_dir:
            run_names.keep(
                self.run_dir.name, self._machine.run, self._options.command, finished=True
            )
        told = status == self._orders.exit_status and not (self._leaving or self._orders.standby)
        if told or self._options.coordinates:  # else the job may go on without this host
            ended = RunEnded(status.code, status.text, time=time.time())
            self._alert(ended, status.text or "the run has ended")
        common = status == self._orders.exit_status and status.code != 2  # so said once a machine
        if not (common and self._options.neighbour):
            if status.detail:
                self._terminal.show_once(status.detail)
            if status.text:
                self._terminal.say(status.text)
            if RESUMES in status.text and self.run_dir and not self._options.run_dir:
                flag = f"--run-dir {shlex.quote(str(self.run_dir.name))}"
                self._terminal.say(
                    f"to go on in the same logs, curves and Hydra folder, add {flag}"
                )
        by_keyboard = self._interrupts.interrupted and status.code == PREEMPTED
        return INTERRUPTED if by_keyboard else status.code

    def _connect(self, stack: ExitStack) -> tuple[Link, str]:
        """Link to the coordinator and open the run directory. Also return this host's IP."""
        options, patience = self._options, self._options.settings.start_timeout
        identity = f"{messages.HOST_PREFIX}{options.host}:{secrets.token_hex(8)}"

        def locate() -> whereabouts.Whereabouts:
            shared = None if options.settings.alone else options.run_dir
            return whereabouts.locate(options, run_dir.claimed(shared) if shared else "", stack)

        here, own = self._await(locate), None
        if not options.standalone:
            own = CoordinatorProcess(here.listen, here.ip, self._terminal, patience, options.etcd)
        address = own.address if own else ""
        candidate = Candidate(identity, address, here.founds, self._sources.used())
        link, claim = Link(options, candidate, here.given, own, stack), None
        if here.founds or options.run_dir:
            folder = self._open_run_dir(options.run_dir)
            if options.coordinates:
                stack.enter_context(closing(self._await(partial(Lock, folder.name))))
            if options.coordinates and options.settings.alone:
                claim = self._await(partial(run_dir.claim, folder.name, address, identity))
            if here.founds:
                self._await(partial(run_dir.point, folder.name, options.etcd))
            link.open(folder, claim)
        return link, here.ip

    def _open_run_dir(self, name: Path | None) -> RunFolder:
        made: Path = self._await(partial(run_dir.create, name or self._await(run_dir.fresh)))
        self.run_dir = RunFolder(made)
        self._logs = Logs(self.run_dir)
        return self.run_dir

    def _turn(self) -> None:
        self._link.tend(self._loop.now, leaving=self._leaving)
        self._processes.tend()
        self._loop.turn(self._link.socket)
        if self._interrupts.interrupted and not self._stores_first():
            self._status = ExitStatus(INTERRUPTED, "interrupted")
            return
        if self._options.debug and any(w.has_quit_debugger for w in self._group.workers()):
            self._status = ExitStatus(INTERRUPTED, "the debugger has quit")
            return
        self._receive()
        self._obey()
        status = self._orders.exit_status or self._link.ended
        self._status = None if any(w.lingers for w in self._group.workers()) else status
        if not self._status:
            self._keep_time()
        due = self._loop.report_due or self._loop.now - self._reported >= HOST_BEAT
        if due and not self._status:
            self._machine.tend()
            self._loop.report_due = not self._report()

    def _stores_first(self) -> bool:
        """After one Ctrl-C, a job that has a step to lose ends as in a preemption."""
        if self._interrupts.interrupted > 1 or self._options.debug:
            return False
        trains = any(worker.arrived for worker in self._group.running())
        if not self._leaving and (trains or not self._options.settings.alone):
            self._terminal.say("finishing the step; press Ctrl-C again to stop at once")
            self._interrupts.leave()
            self._leaving = self._loop.report_due = True
        return self._leaving

    def _receive(self) -> None:
        for message in self._link.receive(self._loop.now):
            if isinstance(message, messages.LoggedEvent):
                if line := self._describe(message.event):
                    self._alert(message.event, line)
                    if not self._options.neighbour:
                        self._terminal.say(line)
            elif isinstance(message, messages.Stalled):
                since = self._stalled[1] if self._stalled else self._loop.now
                self._stalled = message.reason, since
                self._say_once(f"{message.reason}; the job waits")
            elif isinstance(message, Orders):
                self._stalled, full = None, message.standby and not message.exit_status
                line = f"the job has its {self._options.settings.hosts} hosts"
                self._say_once(f"{line}; waiting for one to leave" if full else "")

    def _alert(self, event: Event, line: str) -> None:
        """Every launcher hears of an event, and the one that runs the coordinator passes it on."""
        own = self._link.coordinator
        if self._alerts and (own.claim if own else not self._options.host):
            self._alerts.send(event, line, self._machine.run_variables())

    def _say_once(self, line: str) -> None:
        if line not in ("", self._said) and not self._options.neighbour:
            self._terminal.say(line)
        self._said = line

    def _obey(self) -> None:
        orders = self._orders
        if orders.launch != self._machine.launch:
            self._machine.launch, self._acted = orders.launch, set()
            self._group.disown()
        self._group.let_go(orders.parting)
        if not orders.epoch or ((orders.exit_status or orders.standby) and not orders.actions):
            if orders.standby:
                self._group.disown()
            return
        if not self._logs:
            self._link.open(self._open_run_dir(Path(orders.run_dir) if orders.run_dir else None))
        assert self._logs and self.run_dir
        if not self._machine.run_dir or orders.names != self._machine.run:
            self._machine.run = self._names = orders.names
            self._machine.run_dir = str(self.run_dir.name)
            run_names.keep(self.run_dir.name, orders.names, self._options.command, finished=False)
        self._acted &= {action.id for action in orders.actions}
        for action in orders.actions:
            if action.id not in self._acted:
                self._acted.add(action.id)
                self._loop.report_due = True
                self._act(action)
        if self._copies:
            self._copies.obey(orders)
        if self._capping.obey(orders, idle=not any(self._group.workers())):
            self._group.match(orders.assignments, self._logs)
            self._checks.match(orders.checks, self._logs)
        self._prober.match(orders.probes)
        if self._are_sources_accepted():
            for worker in self._group.workers():
                worker.accept_imports()

    def _are_sources_accepted(self) -> bool:
        """Whether the coordinator has confirmed that every file that ran here is the job's."""
        return self._options.settings.alone or self._orders.accepted >= self._sources.count_used()

    def _act(self, action: messages.HostAction) -> None:
        workers = self._group.workers(action.life, action.rank)
        if fault := action.fault:
            pids = [worker.process.pid for worker in workers if not worker.exited]
            if fault.target == "coordinator":
                pids = [self._link.coordinator.pid] if self._link.coordinator else []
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
        now, link, patience = self._loop.now, self._link, self._options.settings.start_timeout
        if self._interrupts.deadline is not None:
            self._loop.report_due |= not self._leaving
            self._leaving = True
            self._status = self._preempted(self._interrupts.deadline)
        if self._stalled and now - self._stalled[1] > patience:
            raise LaunchError(f"{self._stalled[0]}; gave up after {patience:g} s (--start-timeout)")
        missed = link.trouble or f"the coordinator{link.where} does not answer"
        if now - link.heard > patience and not (link.coordinator and link.coordinator.running):
            hint = f"; is it running, with the same {sockets.SECRET_VARIABLE}?"
            raise LaunchError(missed + ("" if link.trouble else hint))
        if now - link.heard > COORDINATOR_MISSED or (link.trouble and not self._orders.epoch):
            self._say_once(f"{missed}; waiting")

    def _preempted(self, deadline: float) -> ExitStatus | None:
        """Return how to exit, if the launcher cannot wait for the coordinator any longer."""
        now, trains = self._loop.now, any(worker.arrived for worker in self._group.running())
        if not self._orders.epoch or self._orders.standby:
            return ExitStatus(PREEMPTED, "preempted before the first step")
        if now > deadline:
            text = f"preempted; ended by force after {self._interrupts.limit}"
            return ExitStatus(PREEMPTED, text)
        if now - self._link.ordered > ORPHANED_AFTER and not trains:
            text = f"preempted with no coordinator; {RESUMES} from checkpoint_dir"
            return ExitStatus(PREEMPTED, text)
        return None

    def _report(self) -> bool:
        options = self._options
        self._reported = self._loop.now
        report = messages.HostReport(
            host=options.host,
            name=self._machine.name,
            settings=options.settings,
            command=options.command,
            run_dir=str(self.run_dir.name) if self.run_dir else None,
            launch=self._machine.launch,
            hands_over=not options.coordinates,
            address=self._prober.address,
            wants_events=not options.neighbour or bool(options.on_event),
            sources={} if self._are_sources_accepted() else self._sources.used(),
            running=self._group.running(),
            exited=self._group.exited(),
            rendezvous=self._group.rendezvous(),
            checked=self._checks.results,
            probed=self._prober.results,
            acted=tuple(self._acted),
            leaving=self._leaving,
            gone=self._status,
            building=options.building,
            power=self._capping.reading,
            stocks=self._copies.tend() if self._copies else None,
            names=self._names,
        )
        return self._link.send(report)

    def _say_farewell(self) -> None:
        """Send the last report, and let this launcher's coordinator tell the other hosts."""
        deadline, link = self._loop.now + LAST_REPORT_PATIENCE, self._link
        own = link.coordinator if link.coordinator and link.coordinator.claim else None
        while self._orders.epoch and self._loop.now < deadline:
            sent = self._report()
            if sent and not own:
                link.socket.close(linger=1000)
                return
            if own and not own.running:
                return
            self._loop.turn(link.socket, TICK / 5)
            self._receive()

    def _close_alerts(self) -> None:
        assert self._alerts
        self._alerts.close(self._interrupts.patience(hurried=False))

    def _close_output(self) -> None:
        hurried = self._status is None or self._status.code in (INTERRUPTED, PREEMPTED)
        patient = self._interrupts.patience(hurried=hurried)
        self._terminal.close(patient)
        if self._logs:
            self._logs.close(patient)
