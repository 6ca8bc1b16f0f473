"""The worker's end of its line to the launcher: progress, imports, leadership and faults."""

import ctypes
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import msgspec
import torch
from torch import Tensor

from paft.collectives import packing
from paft.fleet.worker import Imported, Leading, Phase, Release, Tripped, WorkerProgress, WorkerSpec
from paft.system import imports

RELEASE_TIMEOUT = 600.0


class LauncherClient:
    """Does nothing without a launcher."""

    def __init__(self, spec: WorkerSpec | None, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._tripwires = list(spec.tripwires) if spec else []
        self._speaks = spec is not None and spec.rank == 0
        self._socket = self._progress = None
        if spec:
            self._socket = socket.socket(fileno=os.dup(spec.channel))
            self._socket.settimeout(RELEASE_TIMEOUT)
            self._progress = os.dup(spec.progress)
        self.delay = 0.0  # added to each batch by an injected slowness

    def mark(self, step: int, microbatch: int | None = None, samples: tuple[int, ...] = ()) -> None:
        """Called before the worker joins the job, and before each batch and each reduction."""
        if self._progress is None:
            return
        line = msgspec.json.encode(WorkerProgress(step, microbatch, samples)) + b"\n"
        with suppress(OSError):  # it only explains a death
            os.pwrite(self._progress, line, 0)
        if imports.active and imports.active.unsettled:
            # What new code has computed must not reach peers that run another text of it.
            imports.active.settle()
            self._ask(Imported())

    def lead(self, leads: bool) -> None:
        if self._socket and self._speaks:
            self._socket.send(msgspec.json.encode(Leading(leads)))

    def armed(self, step: int, phase: Phase) -> bool:
        return any(wire.phase == phase and wire.step <= step for wire in self._tripwires)

    def failpoint(self, step: int, phase: Phase) -> None:
        """Let the launcher inject a fault here, if it has asked to."""
        if not self._socket or not self.armed(step, phase):
            return
        release = self._ask(Tripped(step, phase))
        if release.disarm:
            self._tripwires = [w for w in self._tripwires if w.phase != phase or w.step > step]
        match release.action:
            case "hang":
                threading.Event().wait()
            case "gil":
                ctypes.PyDLL(None).usleep(int(release.seconds * 1e6))  # PyDLL keeps the GIL
            case "raise":
                raise RuntimeError(f"injected in step {step}, phase {phase}")
            case "flip":
                weight = packing.local(self._parameters[0])
                # A high bit: the next update could round a low one away.
                weight.as_strided((1,), (1,)).view(torch.uint8)[-1] ^= 1
            case "slow":
                self.delay = release.seconds

    @contextmanager
    def batch_failpoints(self, step: int) -> Iterator[None]:
        """Those that lie in the script's own code: before a batch, and in its backward pass."""
        self.failpoint(step, "forward")
        with ExitStack() as hooks:
            if self.armed(step, "backward"):
                reached = cache(lambda: self.failpoint(step, "backward"))
                for parameter in self._parameters:
                    if parameter.requires_grad:
                        hook = parameter.register_post_accumulate_grad_hook(lambda _: reached())
                        hooks.callback(hook.remove)
            yield
        if self.delay:
            time.sleep(self.delay)

    def close(self) -> None:
        if self._socket and self._progress is not None:
            self._socket.close()
            os.close(self._progress)
        self._socket = self._progress = None

    def _ask(self, message: Tripped | Imported) -> Release:
        assert self._socket
        self._socket.send(msgspec.json.encode(message))
        try:
            return msgspec.json.decode(self._socket.recv(4096), type=Release)
        except TimeoutError:
            raise TimeoutError(f"waited {RELEASE_TIMEOUT:.0f} s for the launcher") from None
