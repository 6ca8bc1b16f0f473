"""One rank's process, as its launcher sees it: its output, its messages and its end."""

import contextlib
import itertools
import os
import re
import signal
import socket

import msgspec

from paft.events import Cause, CauseKind
from paft.faults.kinds import Failpoint
from paft.fleet import worker as wire
from paft.fleet.messages import Exited, Running
from paft.fleet.worker import Release, WorkerSpec
from paft.launch.backoff import ending
from paft.launch.lines import Lines
from paft.launch.loop import Loop
from paft.launch.output import STDERR, STDOUT, Logs, Terminal, without_nccl_stack
from paft.launch.workers.entry import STACK_SIGNAL
from paft.launch.workers.forking import PACKET_BYTES, Script
from paft.launch.workers.process_tree import close_all
from paft.launch.workers.processes import Processes
from paft.timing import FROZEN_AFTER, PARTING, STACK_WAIT

_DEATHS = itertools.count()
_LAST_WORDS = 4000  # bytes of stderr
_ECHO = re.compile(
    r"Connection (closed|reset|refused)|Broken pipe|gloo/transport|Dist(Network|Store)Error"
    r"|ncclRemoteError|remote process exited"  # since torch 2.15, the error's name is left out
)
_MESSAGES: msgspec.json.Decoder[wire.FromWorker] = msgspec.json.Decoder(wire.FromWorker)


class Worker:
    def __init__(self, spec: WorkerSpec, logs: Logs, loop: Loop, terminal: Terminal) -> None:
        self.spec = spec
        self.exited: Exited | None = None
        self.death = 0  # its place in the order of deaths
        self.lingers = False  # it writes its stacks, or runs its exit handlers
        self._has_imported = False  # and waits to hear that it may go on
        self._ending = False
        self._logs, self._loop, self._terminal = logs, loop, terminal
        self._name = f"replica{spec.replica}-life{spec.life}-rank{spec.rank}"
        self._logged = Lines(loop, lambda _, data: self._log(data))
        self._leads = spec.first_leader and spec.rank == 0
        self._waits_at: Failpoint | None = None
        self._hits = 0
        self._raised: wire.Raised | None = None
        self._last_words = b""
        self._pipes: dict[int, int] = {}  # by the stream that each stands for

    def prepare(
        self, undo: contextlib.ExitStack, directions: int, listener: socket.socket | None
    ) -> None:
        """Open all that it needs. Raises ``OSError``; ``undo`` then closes what there is."""

        def held(descriptor: int) -> int:
            undo.callback(os.close, descriptor)
            undo.callback(self._loop.forget, descriptor)
            return descriptor

        self._far = [held(listener.detach())] if listener else []
        pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel, channel = undo.enter_context(pair[0]), held(pair[1].detach())
        undo.callback(self._loop.forget, self._channel.fileno())
        streams = []
        for stream in (STDOUT, STDERR):
            self._pipes[stream], writing = map(held, os.pipe())
            os.set_blocking(self._pipes[stream], False)
            streams.append(writing)
        self._channel.setblocking(False)
        for ours in (self._channel.fileno(), *self._pipes.values()):
            self._loop.watch(ours, self._read)
        # Not in /dev/shm, which may be full.
        self._progress = held(os.memfd_create("paft-progress"))
        self._stacks = held(os.memfd_create("paft-stacks"))
        files = [held(os.dup(file)) for file in (self._progress, self._stacks, directions)]
        self._far[:0] = [*streams, channel, *files]

    def start(
        self, processes: Processes, environment: dict[str, str], store_file: str | None
    ) -> None:
        self._processes = processes
        self._log(b"")
        program = Script(self.spec, store_file)
        self.process = processes.fork(program, environment, self._far, self._ended)

    def state(self) -> Running:
        frozen = None
        if (since := self.process.stopped_at) is not None and self._loop.now - since > FROZEN_AFTER:
            frozen = self._cause("frozen", "it is stopped", unnoticed=self._loop.now - since)
        state = bool(_contents(self._progress)), self._leads, frozen, self._waits_at, self._hits
        return Running(self.spec.life, self.spec.rank, *state)

    @property
    def has_quit_debugger(self) -> bool:
        return bool(self._raised and self._raised.text.startswith("BdbQuit"))

    def release(self, serial: int, release: Release) -> None:
        if self._waits_at and self._hits == serial and not self.exited:
            self._waits_at = None
            self._answer(release)

    def accept_imports(self) -> None:
        """Tell the worker, if it is waiting to hear it, that the files it has run are the job's."""
        if self._has_imported and not self.exited:
            self._has_imported = False
            self._answer(Release())

    def end(self, save_stack: bool = False) -> None:
        if self._ending:
            return
        self._ending, self.lingers = True, save_stack
        if save_stack:
            self._processes.signal(self.process, STACK_SIGNAL)
            self._loop.later(STACK_WAIT, self._kill)
        else:
            self._kill()

    def let_go(self) -> None:
        """Give a worker that has left the job in order a while to exit by itself."""
        if not self._ending and not self.exited:
            self._ending = self.lingers = True
            self._loop.later(PARTING, self._kill)

    def drain(self) -> None:
        """Pass on what it has written. It must be dead, or this might go on for ever."""
        for _ in range(64):
            if not self.exited and not self._read():
                break
        self._logged.close()

    def _answer(self, release: Release) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(msgspec.json.encode(release))

    def _kill(self) -> None:
        self.lingers = False
        self._processes.signal(self.process, signal.SIGKILL)

    def _read(self) -> bool:
        # Output is read first: a change of leadership that came before it has then arrived too.
        output = {stream: self._read_pipe(stream) for stream in list(self._pipes)}
        led = self._leads
        self._read_channel()
        for stream, data in output.items():
            if data:
                self._logged.put((self._name, stream), data)
                if stream == STDERR:
                    self._last_words = (self._last_words + data)[-_LAST_WORDS:]
                if led or self._leads:
                    self._terminal.pass_through(self._name, stream, without_nccl_stack(data))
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
                case wire.Leading(leads):
                    self._leads = leads
                case Failpoint() as failpoint:
                    self._waits_at, self._hits = failpoint, self._hits + 1
                case wire.Imported():
                    self._has_imported = True
                case wire.Raised() as raised:
                    self._raised = raised
            self._loop.report_due = True

    def _log(self, data: bytes) -> None:
        self._logs.append(f"{self._name}.log", data)

    def _ended(self, code: int) -> None:
        self.drain()
        for stream in list(self._pipes):
            self._close_pipe(stream)
        self._loop.forget(self._channel.fileno())
        self._channel.close()
        self.exited, self.lingers = self._explain(code), False
        if stacks := _contents(self._stacks):
            self._logs.replace(f"{self._name}.stack", stacks)
        close_all([self._stacks, self._progress])
        self.death, self._loop.report_due = next(_DEATHS), True

    def _explain(self, code: int) -> Exited:
        last_words = self._last_words.decode(errors="replace")
        if self._raised:
            self._log(self._raised.traceback.encode())
            cause = self._cause("error", self._raised.text, self._raised.traceback)
        elif code < 0:
            crashed = "Fatal Python error" in last_words
            cause = self._cause("killed", ending(code), last_words if crashed else "")
        elif code:
            cause = self._cause("error", ending(code), last_words)
        else:
            cause = self._cause("error", "the script ended before the job was over")
        echo = bool(_ECHO.search(cause.text if self._raised else cause.traceback))
        return Exited(self.spec.life, code, cause, bool(_contents(self._progress)), echo)

    def _cause(self, kind: CauseKind, text: str, trace: str = "", unnoticed: float = 0.0) -> Cause:
        cause = Cause(kind, text, self.spec.rank, traceback=trace, unnoticed=unnoticed)
        line = _contents(self._progress).partition(b"\n")[0]
        try:
            progress = msgspec.json.decode(line, type=wire.WorkerProgress)
        except msgspec.DecodeError:
            return cause
        return msgspec.structs.replace(cause, **msgspec.structs.asdict(progress))


def _contents(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
