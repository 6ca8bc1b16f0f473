"""The worker's end of its line to the launcher: progress, imports, leadership and faults."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache

import msgspec
from torch import Tensor

from paft.faults.effects import WorkerFaults
from paft.faults.kinds import Failpoint, Phase
from paft.fleet.worker import Imported, Leading, Release, WorkerProgress, WorkerSpec
from paft.power.throttle import Throttle
from paft.system import imports
from paft.timing import LAUNCHER_SILENCE


class LauncherClient:
    """Does nothing without a launcher."""

    def __init__(self, spec: WorkerSpec | None, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._faults = parameters, WorkerFaults(parameters)
        self._failpoints = list(spec.failpoints) if spec else []
        self._speaks = spec is not None and spec.rank == 0
        self.throttle = Throttle(spec.memory_dir if spec else None)
        self._socket = self._progress = None
        if spec:
            self._socket = socket.socket(fileno=os.dup(spec.channel))
            self._socket.settimeout(LAUNCHER_SILENCE)
            self._progress = os.dup(spec.progress)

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

    def failpoint(self, step: int, phase: Phase) -> None:
        """Let the launcher inject a fault here, if it has asked to."""
        if not self._socket or not self._armed(step, phase):
            return
        release = self._ask(here := Failpoint(step, phase))
        if release.disarm:
            self._failpoints = [f for f in self._failpoints if f.phase != phase or f.step > step]
        self._faults.inject(release.action, release.seconds, here, release.flaw)

    @contextmanager
    def batch_failpoints(self, step: int) -> Iterator[None]:
        """Those that lie in the script's own code: before a batch, and in its backward pass."""
        self.failpoint(step, "forward")
        with self.throttle.batch(step), ExitStack() as hooks:
            if self._armed(step, "backward"):
                reached = cache(lambda: self.failpoint(step, "backward"))
                for parameter in self._parameters:
                    if parameter.requires_grad:
                        hook = parameter.register_post_accumulate_grad_hook(lambda _: reached())
                        hooks.callback(hook.remove)
            yield
        self._faults.after_batch()

    def close(self) -> None:
        self._faults.close()
        if self._socket and self._progress is not None:
            self._socket.close()
            os.close(self._progress)
        self._socket = self._progress = None

    def _armed(self, step: int, phase: Phase) -> bool:
        return any(f.phase == phase and f.step <= step for f in self._failpoints)

    def _ask(self, message: Failpoint | Imported) -> Release:
        assert self._socket
        self._socket.send(msgspec.json.encode(message))
        try:
            return msgspec.json.decode(self._socket.recv(4096), type=Release)
        except TimeoutError:
            raise TimeoutError(f"waited {LAUNCHER_SILENCE:.0f} s for the launcher") from None
