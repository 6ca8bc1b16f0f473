"""This host's workers: started and ended until they are the ones that the supervisor wants."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from paft.fleet.messages import Assignment, Exited, Meeting, Running, Seat
from paft.fleet.worker import Ticket
from paft.launch.loop import Loop
from paft.launch.machine import Machine, reserve_port
from paft.launch.options import Options
from paft.launch.processes import Processes
from paft.launch.terminal import Terminal
from paft.launch.worker import Worker


@dataclass
class _Part:
    """The ranks of one life that run here."""

    meeting: Meeting
    port: socket.socket | None  # held here if rank 0 is
    workers: list[Worker] = field(default_factory=list)


class Crew:
    def __init__(
        self,
        options: Options,
        machine: Machine,
        processes: Processes,
        loop: Loop,
        terminal: Terminal,
    ) -> None:
        self._options, self._machine, self._processes = options, machine, processes
        self._loop, self._terminal = loop, terminal
        self._parts: dict[int, _Part] = {}  # by life
        self._dead: dict[Worker, None] = {}  # in the order of their deaths
        self.changed = False

    def workers(self, life: int | None = None, rank: int | None = None) -> Iterator[Worker]:
        for number, part in self._parts.items():
            if life in (None, number):
                yield from (w for w in part.workers if rank in (None, w.ticket.rank))

    def running(self) -> tuple[Running, ...]:
        return tuple(worker.state() for worker in self.workers() if not worker.exited)

    def exited(self) -> tuple[Exited, ...]:
        return tuple(worker.exited for worker in self._dead if worker.exited)

    def meetings(self) -> dict[int, Meeting]:
        return {life: part.meeting for life, part in self._parts.items() if part.port}

    def match(self, assignments: tuple[Assignment, ...], coordinator: str, logs: Path) -> None:
        wanted = {assignment.life: assignment for assignment in assignments}
        for life in self._parts.keys() - wanted.keys():
            for worker in self._parts[life].workers:
                worker.end()
            if all(worker.exited for worker in self._parts[life].workers):
                self._discard(self._parts.pop(life))
        if not self._processes.ready or not (new := sorted(wanted.keys() - self._parts.keys())):
            return
        occupied = self._processes.occupied()
        for assignment in map(wanted.__getitem__, new):
            can_meet = assignment.meeting or assignment.group == 0
            if can_meet and occupied.isdisjoint(seat.slot for seat in assignment.seats):
                self._start(assignment, coordinator, logs)

    def _start(self, assignment: Assignment, coordinator: str, logs: Path) -> None:
        machine = self._machine
        if assignment.group == 0:
            port = reserve_port(machine.address)
            file = str(machine.scratch / f"{assignment.life}.store") if machine.loopback else None
            part = _Part(Meeting(machine.address, port.getsockname()[1], file), port)
        else:
            assert assignment.meeting
            part = _Part(assignment.meeting, None)
        self._parts[assignment.life] = part
        for seat in assignment.seats:
            worker = self._worker(assignment, seat, coordinator, logs)
            listener = None
            if seat.rank == 0 and not part.meeting.file:
                listener = reserve_port(machine.address, part.meeting.port)
            variables = machine.rank_variables(assignment, seat, part.meeting)
            worker.start(self._processes, variables, part.meeting.file, listener)
            part.workers.append(worker)
        self.changed = True

    def _worker(self, assignment: Assignment, seat: Seat, coordinator: str, logs: Path) -> Worker:
        machine, life = self._machine, assignment.life
        ticket = Ticket(
            coordinator=coordinator,
            life=life,
            replica=assignment.replica,
            rank=seat.rank,
            replica_size=self._options.settings.layout.replica_size,
            first_leader=assignment.first_leader,
            host=machine.name,
            address=machine.address,
            memory_dir=str(machine.memory),
            beacon=str(machine.scratch / f"{life}-{seat.rank}.beacon"),
            channel=-1,  # only the forked process knows its number
            tripwires=seat.tripwires,
        )

        def on_change() -> None:
            self.changed = True
            if worker.exited:
                self._dead[worker] = None

        log = logs / f"replica{assignment.replica}-life{life}-rank{seat.rank}.log"
        worker = Worker(ticket, log, self._loop, self._terminal, on_change)
        return worker

    def _discard(self, part: _Part) -> None:
        for worker in part.workers:
            del self._dead[worker]
        if part.port:
            part.port.close()
            if part.meeting.file:
                for file in self._machine.scratch.glob(f"{Path(part.meeting.file).name}.*"):
                    file.unlink(missing_ok=True)
