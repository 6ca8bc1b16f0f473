"""Refuses a collective that spanned the whole job under DDP, and now spans one replica.

Among several ranks, one inside a batch is left alone. It spans that microbatch, whose samples are
the same with any number of replicas.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paft.compat import collectives
from paft.compat.tensors import is_dtensor, local, storage_id
from paft.training.errors import JobError
from paft.training.inner_loop import InnerLoop
from paft.training.setup import Setup
from paft.training.state.inventory import Inventory

# These mean the replica when they use its group. Autograd itself begins DDP's all-reduce.
_BOOKKEEPERS = (
    *(f"torch.distributed.{part}" for part in ("algorithms", "checkpoint", "fsdp", "tensor")),
    *("torch.autograd.graph.", "torch.nn.parallel.", "paft.", "transformers.trainer"),
    *("accelerate.", "lightning.", "pytorch_lightning.", "trl."),
)
# These do what their caller asks.
_PASSERS = (
    "accelerate.utils.operations.",
    *(f"accelerate.accelerator.{name}()" for name in ("gather", "reduce", "check_trigger")),
)
_GROUP = "spans only this process, as each replica has a process group of its own"
_INSTEAD = (
    "For a mean over the job use step.record() and step.metrics, for a count of tokens "
    "step.weight(), for a shared decision job.once() or job.stop()"
)
_LARGER = "give a replica several ranks, with --replica-size and DistributedDataParallel"


@contextmanager
def refused(setup: Setup, open_loop: Callable[[], InnerLoop | None]) -> Iterator[None]:
    """Outside its steps anything goes."""
    inventory, env = setup.state.inventory, setup.env
    # A trainer's sums after a step are for its adapter to deal with.
    if env.replicas == 1 or (env.size > 1 and setup.under_trainer):
        yield
        return

    def hear(collective: collectives.Collective) -> None:
        if not (loop := open_loop()) or (env.size > 1 and not loop.committed):
            return
        if not (frame := _script_behind(collective.caller)):
            return
        in_batch = loop.work.entry is not None
        # An evaluation that is shared out by the group's ranks covers all its data here.
        evaluates = not torch.is_grad_enabled() or not any(m.training for m in inventory.models)
        if (evaluates and not in_batch) or _keeps_ranks_equal(collective, inventory):
            return
        it = (
            f"the collective {collective.name} in {frame.f_code.co_filename}, line {frame.f_lineno}"
        )
        if env.size == 1:
            raise JobError(
                f"{it}, {_GROUP}; remove it. {_INSTEAD}. For a loss that needs other processes' "
                f"samples, {_LARGER}"
            )
        if _adds_up_batches(collective, inventory, env.size) and not _in_task(frame):
            raise JobError(
                f"{it}, spans only this replica, whose share of a step's batches changes with "
                f"every fault; remove it. {_INSTEAD}. If it is meant for this replica's ranks "
                "alone, put it under torch.no_grad()"
            )

    def normalize(path: str, module: nn.Module, _: object) -> None:
        if module.training and open_loop():
            raise JobError(
                f"the collective of the SyncBatchNorm {path[:-1]} {_GROUP}; use a plain BatchNorm "
                f"to normalise each microbatch by itself, or {_LARGER}"
            )

    with ExitStack() as stack:
        if torch.distributed.is_initialized():
            stack.enter_context(collectives.listening(hear))
        for path, module in inventory.modules.items():
            if env.size == 1 and isinstance(module, nn.SyncBatchNorm):  # it begins no collective
                stack.callback(module.register_forward_pre_hook(partial(normalize, path)).remove)
        yield


def _script_behind(caller: FrameType | None) -> FrameType | None:
    """The script's code that asked for a collective, unless a library did for itself."""
    for frame, _ in traceback.walk_stack(caller) if caller else ():
        module = frame.f_globals.get("__name__")  # a compiled graph has none
        name = f"{module}.{frame.f_code.co_name}()"
        if name.startswith(_BOOKKEEPERS) and not name.startswith(_PASSERS):
            return None
        if module and not name.startswith(("torch.", *_PASSERS)):
            return frame
    return None


def _in_task(caller: FrameType) -> bool:
    """The function of ``job.map`` runs on the ranks of one replica."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(caller))
    return any(name.startswith("paft.training.") for name in modules)


def _adds_up_batches(collective: collectives.Collective, inventory: Inventory, ranks: int) -> bool:
    """After the inner loop, DDP's ranks differ only in what their batches left. Where ranks share
    the model, they may also add up a norm or a flag of their shards, so only a count stands out."""
    if "allreduce" not in collective.name or (tensor := collective.tensor) is None:
        return False
    replicated = {
        parameter
        for module in inventory.modules.values()
        if isinstance(module, DistributedDataParallel)
        if module.process_group.size() == ranks and not module.parameters_to_ignore
        for parameter in module.parameters()
    }
    if replicated.issuperset(inventory.parameters) and not any(map(is_dtensor, replicated)):
        return True
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor > 1).any())


def _keeps_ranks_equal(collective: collectives.Collective, inventory: Inventory) -> bool:
    """Whether it does DDP's work by hand: on the model's own tensors, or a copy of gradients."""
    if (tensor := collective.tensor) is None:
        return False
    gradients = [p.grad for p in inventory.parameters if p.grad is not None]
    sizes = [gradient.numel() for gradient in gradients]
    if "allreduce" in collective.name and tensor.numel() in {*sizes, sum(sizes)} - {1}:
        return True
    buffers = (buffer for model in inventory.models for buffer in model.buffers())
    own: list[Tensor] = [*gradients, *inventory.parameters, *buffers]
    return _memory(tensor) in map(_memory, own)


def _memory(tensor: Tensor) -> int:
    return id(tensor) if tensor.is_sparse else storage_id(local(tensor))
