"""What a job must know of the objects that Accelerate prepares. It never imports Accelerate."""

import gc
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from paft.compat.accelerate import accelerator_state
from paft.compat.modules import loaders_of
from paft.training import library_patches
from paft.training.data.prefetch import options_of
from paft.training.errors import JobError

FSDP1 = "it keeps parameters in flat buffers of its own; ask for version 2"

# The fork server imports this module, so this comes before any script under `paft run`.
library_patches.install()


class Processes:
    """The processes that Accelerate would have started, for a loader's microbatches a step.

    It takes the place of the data's source in the job's state.
    """

    def __init__(self, data: Any) -> None:
        """``data`` is a ``Loader`` that is yet to be opened."""
        loader = data.loader
        self._count = max(1, data.microbatches // (accumulation() if is_prepared(loader) else 1))
        self._source: Any = None
        for each in _alive(sys.modules["accelerate.accelerator"].Accelerator):
            if each.split_batches and any(loader is known for known in loaders_of(each)):
                data.loader = split(loader, self._count, each.even_batches)

    def around(self, source: object) -> Self:
        self._source = source
        return self

    def state_dict(self) -> dict[str, Any]:
        return {**self._source.state_dict(), "processes": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state.get("processes", 1)  # a run keeps the pace that it was stored with
        self._source.load_state_dict({k: v for k, v in state.items() if k != "processes"})

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """A prepared scheduler takes a step for each process, in every update."""

        def step(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            once = scheduler.split_batches or not scheduler.step_with_optimizer
            times = 1 if once else self._count
            if times > 1 and hasattr(scheduler.gradient_state, "counted_before_scheduler"):
                raise JobError(
                    f"the prepared scheduler would take {times} steps for each update, as on "
                    f"{times} processes, but the script may have sized it by "
                    "accelerator.num_processes, which counts one replica's; size it in updates, "
                    "and give the Accelerator step_scheduler_with_optimizer=False"
                )
            for _ in range(times):
                own(scheduler, *args, **kwargs)

        kind = sys.modules["accelerate.scheduler"].AcceleratedScheduler
        own, kind.step = kind.step, step
        try:
            yield
        finally:
            kind.step = own


def processes_of(data: object) -> Processes | None:
    """Other data than a loader has a global batch of its own, which no count of processes moves."""
    used = "accelerate.accelerator" in sys.modules and hasattr(data, "loader")
    return Processes(data) if used else None


def split(loader: Any, parts: int, even: bool) -> Any:
    """For ``split_batches``: each batch of a prepared loader, in a part for each process."""
    if parts == 1:
        return loader
    iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    batches = getattr(loader, name)
    # Under a process group, Accelerate has split them among the replica's ranks.
    size = batches.batch_size // getattr(batches, "num_processes", 1)
    if size % parts:
        raise ValueError(
            f"split_batches=True needs a batch size that is a multiple of the {parts} processes "
            f"that the job stands for, and it is {size}"
        )
    given: dict[str, Any] = {name: SplitBatches(batches, size, parts, even)}
    if iterable:
        given = {"batch_size": size // parts, "drop_last": loader.drop_last}
    elif name == "sampler":
        given["batch_size"] = None
    given |= options_of(loader)
    kind = sys.modules["accelerate.data_loader"].DataLoaderShard
    return kind(loader.dataset, device=getattr(loader, "device", None), **given)


class SplitBatches:
    """With ``even``, a short last batch is filled up from the first, as Accelerate does."""

    def __init__(self, batches: Any, size: int, parts: int, even: bool) -> None:
        self.batch_sampler, self._size, self._part, self._even = batches, size, size // parts, even

    def __len__(self) -> int:
        if self._even:
            return len(self.batch_sampler) * (self._size // self._part)
        return sum(1 for _ in self)

    def __iter__(self) -> Iterator[list[Any]]:
        first: list[Any] = []
        for batch in map(list, self.batch_sampler):
            first = first or list(batch)
            if self._even:
                batch.extend(itertools.islice(itertools.cycle(first), self._size - len(batch)))
            yield from (batch[at : at + self._part] for at in range(0, len(batch), self._part))


def make_loss_scales(device: torch.device) -> None:
    """A scaler makes its tensors in its first batch, and a replica's first step may have none."""
    for scaler in _alive(torch.amp.GradScaler):
        scaler.scale(torch.zeros((), device=device))


def _alive(kind: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def refuse_other_engines() -> None:
    """Accelerate's configuration can put another library in charge of the gradients."""
    state = accelerator_state()
    engine = getattr(state.get("distributed_type"), "value", "")
    if engine == "FSDP" and state["fsdp_plugin"].fsdp_version == 1:
        raise JobError(f"paft cannot honour Accelerate's FSDP of version 1: {FSDP1}")
    if name := {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.get(engine):
        raise JobError(
            f"paft cannot honour Accelerate's {name}: it sums gradients and keeps the optimizer "
            "itself; shard with FSDP2 instead"
        )


def is_prepared(value: object) -> bool:
    return type(value).__module__.startswith("accelerate.")


def accumulation() -> int:
    """The ``gradient_accumulation_steps`` of the script's accelerator."""
    module = sys.modules.get("accelerate.state")
    return int(module.GradientState().num_steps) if module else 1


@contextmanager
def without_accumulation(warn: Callable[[str], None] | None) -> Iterator[None]:
    """``accumulate`` counts this replica's batches to skip updates, and ``backward`` divides."""
    if (steps := accumulation()) == 1:
        yield
        return
    if warn:
        warn(
            f"the accelerator's gradient_accumulation_steps={steps} is not used: the job's data "
            "sets the size of a step, and every step makes an update"
        )
    state = sys.modules["accelerate.state"].GradientState()
    state.plugin_kwargs["num_steps"], state.sync_gradients = 1, True
    try:
        yield
    finally:
        state.plugin_kwargs["num_steps"] = steps


def scalers(optimizer: object) -> dict[str, Any]:
    """The accelerator's gradient scaler, which its optimizers hold."""
    each: Any = optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]
    found = [o.scaler for o in each if is_prepared(o) and getattr(o, "scaler", None)]
    return {"scaler": found[0]} if found else {}


def place(batch: Any, loader: object) -> Any:
    """A prepared loader moves its batches to the device."""
    if is_prepared(loader) and (device := getattr(loader, "device", None)) is not None:
        return sys.modules["accelerate.utils"].send_to_device(batch, device)
    return batch
