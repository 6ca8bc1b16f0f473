"""One rank's process, as its launcher sees it: its output, its messages and its end."""

import contextlib
import os
import re
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from paft.events import Cause, CauseKind
from paft.fleet.messages import Exited, Running, Trip
from paft.fleet.worker import Beacon, FromWorker, Leading, Raised, Release, Ticket, Tripped
from paft.launch.entry import STACK_SIGNAL
from paft.launch.forking import PACKET_BYTES, Script
from paft.launch.loop import Loop
from paft.launch.processes import Processes
from paft.launch.terminal import STDERR, STDOUT, Terminal

FROZEN_AFTER = 1.5  # seconds for which a process may be stopped
_STACK_WAIT = 2.0
_LAST_WORDS = 4000  # bytes of stderr
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|gloo/transport|Dist(Network|Store)Error"
    r"|ncclRemoteError"
)
_MESSAGES: msgspec.json.Decoder[FromWorker] = msgspec.json.Decoder(FromWorker)


class Worker:
    def __init__(
        self,
        ticket: Ticket,
        log: Path,
        loop: Loop,
        terminal: Terminal,
        on_change: Callable[[], None],
    ) -> None:
        self.ticket = ticket
        self.exited: Exited | None = None
        self.saving_stack = False
        self._ending = False
        self._loop, self._terminal, self._on_change = loop, terminal, on_change
        self._log_path = log
        self._stack_file = Path(ticket.beacon).with_suffix(".stack")
        self._leads = ticket.first_leader and ticket.rank == 0
        self._arrived = False
        self._trip: Trip | None = None
        self._trips = 0
        self._raised: Raised | None = None
        self._last_words = b""
        self._pipes: dict[int, int] = {}  # by the stream that each stands for

    def start(
        self,
        processes: Processes,
        environment: dict[str, str],
        store_file: str | None,
        listener: socket.socket | None,
    ) -> None:
        self._processes = processes
        self._channel, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._loop.watch(self._channel.fileno(), self._listen)
        descriptors = []
        for stream in (STDOUT, STDERR):
            self._pipes[stream], writing = os.pipe()
            os.set_blocking(self._pipes[stream], False)
            self._loop.watch(self._pipes[stream], self._listen)
            descriptors.append(writing)
        descriptors += [far.detach(), *([listener.detach()] if listener else [])]
        Path(self.ticket.beacon).touch()
        self._log(b"")
        task = Script(msgspec.json.encode(self.ticket), str(self._stack_file), store_file)
        self.process = processes.fork(task, environment, descriptors, self._ended)

    def state(self) -> Running:
        frozen = None
        if (since := self.process.stopped_at) is not None and self._loop.now - since > FROZEN_AFTER:
            frozen = self._cause("frozen", "it is stopped", unnoticed=self._loop.now - since)
        ticket = self.ticket
        return Running(
            ticket.life, ticket.rank, self._has_arrived(), self._leads, frozen, self._trip
        )

    def release(self, serial: int, release: Release) -> None:
        if self._trip and self._trip.serial == serial and not self.exited:
            self._trip = None
            with contextlib.suppress(OSError):
                self._channel.send(msgspec.json.encode(release))

    def end(self, save_stack: bool = False) -> None:
        if self._ending:
            return
        self._ending, self.saving_stack = True, save_stack
        if save_stack:
            self._processes.signal(self.process, STACK_SIGNAL)
            self._loop.later(_STACK_WAIT, self._kill)
        else:
            self._kill()

    def drain(self) -> None:
        """Pass on what it has written. It must be dead, or this might go on for ever."""
        for _ in range(64):
            if not self.exited and not self._read():
                return

    def _kill(self) -> None:
        self.saving_stack = False
        self._processes.signal(self.process, signal.SIGKILL)

    def _listen(self) -> None:
        self._read()

    def _read(self) -> bool:
        # Output is read first: a change of leadership that came before it has then arrived too.
        output = {stream: self._read_pipe(stream) for stream in list(self._pipes)}
        led = self._leads
        self._read_channel()
        for stream, data in output.items():
            if data:
                self._log(data)
                if stream == STDERR:
                    self._last_words = (self._last_words + data)[-_LAST_WORDS:]
                if led or self._leads:
                    self._terminal.pass_through(stream, data)
        return any(output.values())

    def _read_pipe(self, stream: int) -> bytes:
        try:
            data = os.read(self._pipes[stream], 1 << 16)
        except BlockingIOError:
            return b""
        if not data:
            self._close_pipe(stream)
        return data

    def _close_pipe(self, stream: int) -> None:
        self._loop.forget(self._pipes[stream])
        os.close(self._pipes.pop(stream))

    def _read_channel(self) -> None:
        while True:
            try:
                packet = self._channel.recv(PACKET_BYTES)
            except BlockingIOError:
                return
            except ConnectionError:  # it left a release unread; its own packets still follow
                continue
            if not packet:
                self._loop.forget(self._channel.fileno())
                return
            match _MESSAGES.decode(packet):
                case Leading(leads):
                    self._leads = leads
                case Tripped(step, phase):
                    self._trips += 1
                    self._trip = Trip(self._trips, step, phase)
                case Raised() as raised:
                    self._raised = raised
            self._on_change()

    def _log(self, data: bytes) -> None:
        # A full disk costs the log, and not the job.
        with contextlib.suppress(OSError), self._log_path.open("ab") as log:
            log.write(data)

    def _ended(self, code: int) -> None:
        self.drain()
        for stream in list(self._pipes):
            self._close_pipe(stream)
        self._loop.forget(self._channel.fileno())
        self._channel.close()
        self.exited, self.saving_stack = self._explain(code), False
        with contextlib.suppress(OSError):
            if stack := self._stack_file.read_bytes():
                self._log_path.with_suffix(".stack").write_bytes(stack)
        self._stack_file.unlink(missing_ok=True)
        Path(self.ticket.beacon).unlink(missing_ok=True)
        self._on_change()

    def _explain(self, code: int) -> Exited:
        last_words = self._last_words.decode(errors="replace")
        if self._raised:
            self._log(self._raised.traceback.encode())
            cause = self._cause("error", self._raised.text, self._raised.traceback)
        elif code < 0:
            names = {number.value: number.name for number in signal.Signals}
            crashed = "Fatal Python error" in last_words
            text = names.get(-code, f"signal {-code}")
            cause = self._cause("killed", text, last_words if crashed else "")
        elif code:
            cause = self._cause("error", f"exit code {code}", last_words)
        else:
            cause = self._cause("error", "the script ended before the job was over")
        echo = bool(_ECHO.search(cause.text if self._raised else cause.traceback))
        return Exited(self.ticket.life, code, cause, self._has_arrived(), echo)

    def _has_arrived(self) -> bool:
        if not self._arrived:
            with contextlib.suppress(OSError):
                self._arrived = Path(self.ticket.beacon).stat().st_size > 0
        return self._arrived

    def _cause(self, kind: CauseKind, text: str, trace: str = "", unnoticed: float = 0.0) -> Cause:
        cause = Cause(kind, text, self.ticket.rank, traceback=trace, unnoticed=unnoticed)
        try:
            line = Path(self.ticket.beacon).read_bytes().partition(b"\n")[0]
            beacon = msgspec.json.decode(line, type=Beacon)
        except (OSError, msgspec.DecodeError):
            return cause
        return msgspec.structs.replace(cause, **msgspec.structs.asdict(beacon))
