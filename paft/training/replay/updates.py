"""Checks that the first step after a rollback updates the weights as it did before.

A replayed gradient does not show what the script does after the commit, such as clipping by past
norms. A state is kept before that happens, so the record of its update lies beside it.
"""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from paft.checkpoint.internal import CheckpointError, Storage
from paft.collectives.digest import digest_on_device
from paft.collectives.transport import cuda
from paft.protocol.plans import TrainPlan
from paft.system import threads
from paft.timing import RECORD_PATIENCE
from paft.training.features.measuring import values_of
from paft.training.maps import Trace
from paft.training.replay import settings
from paft.training.replay.summary import OTHER_KERNELS, SAME_KERNELS
from paft.training.setup import Setup

SLOTS = 13  # records that a folder holds; a prime, so that kept steps take them in turn
SAMPLES = 32  # values of each tensor
_NARROW = torch.float16, torch.bfloat16
_FLOATS = *_NARROW, torch.float32, torch.float64


class Update(msgspec.Struct, frozen=True):
    """It is written before each optimizer's step, and is whole once the step's body has ended."""

    branch: str
    step: int
    microbatches: tuple[int, ...]  # which a job that shrinks may choose otherwise the next time
    gradients: tuple[bytes, ...] = ()  # that each optimizer was given: digests, or else samples
    weights: bytes = b""  # samples
    rates: settings.Settings = {}
    maps: dict[str, Trace] = {}


class Updates:
    def __init__(self, setup: Setup) -> None:
        self._state, self._job, self._env = setup.state, setup.settings, setup.env
        url, options = setup.options.checkpoint_dir, setup.options.storage_options
        self._storage = Storage(url, options) if url and not setup.env.rank else None
        self._maps = setup.maps
        self.expected: Update | None = None
        self._plan: TrainPlan | None = None  # of a step that is recorded or compared
        self._given: list[cuda.HostCopy] = []
        self._before: cuda.HostCopy | None = None  # the weights, in a step that is compared
        self._threads: dict[str, threading.Thread] = {}

    def expect(self, folder: str, branch: str, step: int, *, stored: bool) -> None:
        """The state before that step was restored."""
        name, memory, found = self._name(folder, step), self._env.snapshot_dir, []
        with suppress(OSError):
            found += [(memory / name).read_bytes()] if memory else []
        with suppress(CheckpointError):
            found += [self._storage.read(name)] if stored and self._storage else []
        for data in found:
            with suppress(msgspec.DecodeError):
                update = msgspec.msgpack.decode(data, type=Update)
                if (update.branch, update.step) == (branch, step):
                    self.expected = update

    def begin(self, plan: TrainPlan, *, kept: bool) -> None:
        """The step is committed. ``kept``: so is the state before it, by this replica."""
        if self.expected and self.expected.microbatches != plan.computed:
            self.expected = None
        has_place = self._env.snapshot_dir or (self._storage and plan.keep == "storage")
        self._plan, self._given = plan if self.expected or (kept and has_place) else None, []
        if expected := self.expected:
            self._before = cuda.HostCopy(sample(self._state.parameters))
            # This process may be lost too, before it has compared.
            self._write(plan, lambda: replace(expected, branch=plan.state.branch.name), whole=True)

    def note(self, optimizer: Optimizer) -> None:
        """It is about to step."""
        if not self._plan:
            return
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        grads = [each.grad for each in parameters if each.grad is not None]
        if self._job.exact:
            found = _joined([digest_on_device(values_of(each)).view(1) for each in grads])
        else:
            found = sample(grads)
        self._given.append(cuda.HostCopy(found))
        if not self.expected:
            self._write(self._plan, self._record(self._plan, None), whole=False)

    def end(self, slack: float, rounding: float, scale: float) -> str:
        """The step's body has ended. Return how it differs from the expected one.

        Rates may differ by ``slack``, and gradients by ``rounding``. ``scale`` is the norm of a
        microbatch's ``sample``.
        """
        (plan, self._plan), (expected, self.expected) = (self._plan, None), (self.expected, None)
        if not plan:
            return ""
        record = self._record(plan, cuda.HostCopy(sample(self._state.parameters)))
        if expected and not self._maps.explain(expected.maps):
            now = record()
            what = settings.difference(expected.rates, now.rates, slack)
            if what := what or self._difference(expected, now, max(slack, rounding), scale):
                return what
        self._write(plan, record, whole=True)
        return ""

    def close(self) -> None:
        for thread in self._threads.values():
            thread.join(RECORD_PATIENCE)

    def _difference(self, was: Update, now: Update, rounding: float, scale: float) -> str:
        exact = self._job.exact
        if self._job.compression or any(p.dtype in _NARROW for p in self._state.parameters):
            rounding = max(rounding, OTHER_KERNELS)  # other members add in another order
        other_gradient = "the optimizer is given another gradient"
        if len(now.gradients) < len(was.gradients):
            return other_gradient
        for one, other in zip(was.gradients, now.gradients, strict=False):
            if one == other:
                continue
            if exact or len(one) != len(other):
                return other_gradient
            gap = np.linalg.norm(_values(one) - _values(other))
            if not gap <= rounding * np.linalg.norm(_values(one)):
                # Microbatches that cancel leave nothing but rounding, and an overflow nothing.
                return other_gradient if gap > SAME_KERNELS * scale else ""
        assert self._before
        before = self._before.read().numpy()
        if not len(was.weights) == len(now.weights) == before.nbytes:
            return ""
        if exact or (was.gradients == now.gradients != () and rounding <= SAME_KERNELS):
            # One value may be a flipped bit, which is why the job went back.
            differ = np.count_nonzero(_bits(was.weights) != _bits(now.weights)) > 1
        else:  # an optimizer may amplify rounding, but not much in most weights
            then, since = _values(was.weights) - before, _values(now.weights) - before
            moved = np.maximum(abs(then), abs(since))
            far = np.count_nonzero(abs(then - since) > moved / 4)
            differ = far > max(np.count_nonzero(moved) / 2, SAMPLES / 4)
        return "the same gradient gives other weights" if differ else ""

    def _record(self, plan: TrainPlan, weights: cuda.HostCopy | None) -> Callable[[], Update]:
        """Calling the result waits for a GPU."""
        given, traces = list(self._given), self._maps.traces
        rates = settings.of_optimizers(self._state.inventory.optimizers) if weights else {}
        return lambda: Update(
            plan.state.branch.name,
            plan.step,
            plan.computed,
            gradients=tuple(each.read().numpy().tobytes() for each in given),
            weights=weights.read().numpy().tobytes() if weights else b"",
            rates=rates,
            maps=traces,
        )

    def _write(self, plan: TrainPlan, record: Callable[[], Update], *, whole: bool) -> None:
        name = self._name(plan.sites.folder, plan.step)
        memory, storage = self._env.snapshot_dir, self._storage

        def to_memory() -> None:
            with suppress(OSError):  # then the snapshots have nowhere to go either
                if path := memory and memory / name:
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                    draft = path.with_suffix(f".{os.getpid()}")
                    draft.write_bytes(msgspec.msgpack.encode(record()))
                    draft.replace(path)

        def to_storage() -> None:
            with suppress(CheckpointError):  # the checkpoint's writer reports that
                if storage and (storage.is_object_store or storage.has("")):
                    storage.publish(name, msgspec.msgpack.encode(record()))

        if self._state.device.type == "cpu":
            to_memory()
        else:
            if earlier := self._threads.get("memory"):
                earlier.join()
            self._threads["memory"] = threads.start("paft-updates", to_memory)
        uploads = (earlier := self._threads.get("storage")) and earlier.is_alive()
        if whole and storage and plan.keep == "storage" and not uploads:
            self._threads["storage"] = threads.start("paft-updates", to_storage)

    def _name(self, folder: str, step: int) -> str:
        return f"{folder}/updates/{self._env.rank}-{step % SLOTS}".lstrip("/")


def sample(tensors: Iterable[Tensor]) -> Tensor:
    """The same few values of each, which take no time to read whatever its size."""
    plain = (each for each in map(values_of, tensors) if type(each) is Tensor)
    floats = (each for each in plain if each.dtype in _FLOATS)
    return _joined([each.take(_places(each.numel(), each.device)) for each in floats]).float()


@cache
def _places(count: int, device: torch.device) -> Tensor:
    return torch.arange(min(count, SAMPLES), device=device) * 2_654_435_761 % max(count, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([each.to(parts[0].device) for each in parts]) if parts else torch.zeros(0)


def _values(samples: bytes) -> NDArray[Any]:
    return np.frombuffer(samples, "<f4").astype(np.float64)


def _bits(samples: bytes) -> NDArray[Any]:
    return np.frombuffer(samples, "<i4")
