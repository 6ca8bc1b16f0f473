"""The fork server: imports torch once, forks workers, and ends them all when the launcher is gone.

Nothing here may start a thread, run an OpenMP operation, make a ZeroMQ context or call CUDA:
none of those survives a fork.
"""

import contextlib
import gc
import importlib
import io
import os
import select
import shutil
import signal
import socket
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

import msgspec

from paft.compat import IMPORTED_BY_OPTIMIZERS
from paft.fleet.worker import SPEC_VARIABLE
from paft.launch.workers import entry, forking, process_tree
from paft.launch.workers.process_tree import close_all
from paft.power import nvml
from paft.system import leadership, variables
from paft.system.imports import Imports
from paft.system.shortage import summary
from paft.system.sources import Sources
from paft.system.stop_signals import STOP_SIGNALS
from paft.text import encodable

_WARM = (
    "numpy.random",
    "torch",
    IMPORTED_BY_OPTIMIZERS,
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "paft.launch.host.health",
    "paft.compat.rendezvous",
    "paft.training.job",
    "paft.checkpoint",
)
# A scheduler may send these to every process. The launcher decides what they mean.
_IGNORED = (signal.SIGINT, signal.SIGHUP, *STOP_SIGNALS)
_FORK_PAUSE = 0.25  # seconds between tries of a fork that fails


class Forker:
    def __init__(self, launcher: socket.socket, argv: list[str], imports: Imports) -> None:
        self._launcher = launcher
        self._argv, self._imports = argv, imports
        self._unforked: deque[tuple[forking.Fork, list[int]]] = deque()
        self._delayed = False
        self._keys: dict[int, int] = {}  # by pid
        self._bell, self._clapper = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> None:
        """Answer the launcher until it is gone, which may raise ``ConnectionError``."""
        signal.set_wakeup_fd(self._clapper, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        requests = msgspec.msgpack.Decoder(forking.ToServer)
        self._tell(forking.Ping())
        while True:
            pause = _FORK_PAUSE if self._unforked else None
            ready, _, _ = select.select([self._bell, self._launcher.fileno()], [], [], pause)
            if self._bell in ready:
                os.read(self._bell, 4096)
                self._reap()
            if self._launcher.fileno() in ready:
                packet, descriptors, _, _ = socket.recv_fds(
                    self._launcher, forking.PACKET_BYTES, forking.MOST_DESCRIPTORS
                )
                if not packet:
                    return
                request = requests.decode(packet)
                if isinstance(request, forking.Signal):
                    self._signal(request)
                elif isinstance(request, forking.Ping):
                    self._tell(request)
                else:
                    self._unforked.append((request, descriptors))
            while self._unforked and self._fork(*self._unforked[0]):
                close_all(self._unforked.popleft()[1])

    def _tell(self, reply: forking.FromServer) -> None:
        self._launcher.send(msgspec.msgpack.encode(reply))

    def _signal(self, request: forking.Signal) -> None:
        for pid, key in self._keys.items():
            if key == request.key:
                os.kill(pid, request.number)
        for unforked in [each for each in self._unforked if each[0].key == request.key]:
            self._unforked.remove(unforked)
            close_all(unforked[1])
            self._tell(forking.Reaped(request.key, -request.number))

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
                if not pid:
                    return
                if pid not in self._keys:
                    continue  # an adopted orphan
                if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
                    self._tell(forking.Alive(self._keys[pid], pid, os.WIFSTOPPED(status)))
                else:
                    process_tree.signal_group(pid, signal.SIGKILL)  # its loaders and its writer
                    code = os.waitstatus_to_exitcode(status)
                    self._tell(forking.Reaped(self._keys.pop(pid), code))

    def _fork(self, request: forking.Fork, descriptors: list[int]) -> bool:
        server = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:  # this process's death would take every worker with it
            if not self._delayed:
                self._tell(forking.Delayed(error.strerror or summary(error)))
            self._delayed = True
            return False
        if not pid:
            try:
                process_tree.die_with(server)
                self._become(request, descriptors)
            except BaseException:
                traceback.print_exc()
            finally:
                entry.leave(1)
        self._keys[pid], self._delayed = request.key, False
        self._tell(forking.Alive(request.key, pid))
        return True

    def _become(self, request: forking.Fork, descriptors: list[int]) -> NoReturn:
        import numpy
        import torch

        from paft.compat import rendezvous
        from paft.launch.host import health

        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, *_IGNORED):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._launcher.close()
        output, rest = descriptors[:2], descriptors[2:]
        os.dup2(output[0], 1)
        os.dup2(output[-1], 2)
        close_all([*output, self._bell, self._clapper])
        for _, others in list(self._unforked)[1:]:
            close_all(others)
        for descriptor in rest:
            os.set_inheritable(descriptor, False)
        os.environ.update(request.environment)
        numpy.random.seed()  # Python's own generator reseeds itself at a fork
        torch.default_generator.seed()

        program = request.program
        if isinstance(program, forking.HealthCheck):
            health.check(program.command)
        channel, progress, stacks, directions, *listener = rest
        spec = msgspec.structs.replace(
            program.spec, channel=channel, progress=progress, directions=directions
        )
        os.environ[SPEC_VARIABLE] = msgspec.json.encode(spec).decode()
        rendezvous.arrange(program.store_file, listener[0] if listener else None)
        if spec.debug:
            leadership.debug()
        leadership.follow(spec.first_leader and spec.rank == 0)
        variables.remember()
        entry.run_script(self._argv, self._imports, channel, stacks)


def _import(modules: Sequence[str], verb: str) -> forking.Complaint | None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            return forking.Complaint(encodable(f"cannot {verb} {module!r}: {summary(error)}"[:900]))
    return None


def _warm_up(preload: list[str], argv: list[str], imports: Imports) -> forking.Complaint | None:
    gc.disable()
    if complaint := _import(_WARM, "import"):
        return complaint
    # torch unregisters its operators at exit, which would copy 30 MiB of pages into each worker.
    for finalizer in weakref.finalize._registry:  # type: ignore[attr-defined]
        finalizer.atexit = False
    sys.argv = argv
    imports.install()
    if complaint := _import(preload, "preload"):
        return complaint
    # A collection in a worker would write to, and so copy, every page that holds an object.
    gc.freeze()
    gc.enable()
    return None


def main() -> None:
    descriptor, sources, scratch, preload, *argv = sys.argv[1:]
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True)
    process_tree.adopt_orphans()
    process_tree.wake_with_death_of_parent()
    launcher = socket.socket(fileno=int(descriptor))
    for inherited in descriptor, sources:  # or a preloaded module's child would hide this death
        os.set_inheritable(int(inherited), False)
    imports = Imports(Sources(int(sources)))
    complaint = _warm_up(preload.split(",") if preload else [], argv, imports)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    with contextlib.suppress(ConnectionError):
        if complaint:
            launcher.send(msgspec.msgpack.encode(complaint))
            entry.leave(1)  # the launcher lives, and its snapshots are for the next server
        Forker(launcher, argv, imports).serve()
    process_tree.end_descendants()
    nvml.put_back(lambda _: None)  # GPUs' power limits, if the launcher was killed
    shutil.rmtree(scratch, ignore_errors=True)
    entry.leave(0)


if __name__ == "__main__":
    main()
