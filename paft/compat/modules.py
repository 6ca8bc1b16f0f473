"""What torch does not publish about modules and optimizers."""

import sys
from collections.abc import Callable
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.utils.parametrizations import _SpectralNorm

from paft.compat.tensors import clone_all

_Table = Callable[[nn.Module], dict[str, Any]]

# A module's own live tables, which may be watched and written.
parameters_of: _Table = attrgetter("_parameters")
buffers_of: _Table = attrgetter("_buffers")
children_of: _Table = attrgetter("_modules")
non_persistent: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")

loaders_of = attrgetter("_dataloaders")  # that an ``Accelerator`` has prepared

MILESTONES = "_milestones"  # in the state of a ``SequentialLR``
EXTRA = "_extra_state"  # the key of ``get_extra_state()``
_WRAPPED = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_MODULES_OWN = frozenset(vars(nn.Module())) - {"training"} | {"_initialize_hook", "_load_hook"}
_OPTIMIZERS_LATER = {"step", "_opt_called", "_warned_capturable_if_run_uncaptured"}
OPTIMIZERS_OWN = frozenset(vars(torch.optim.SGD([torch.empty(0)]))) | _OPTIMIZERS_LATER
# What these keep is about their own process.
_WRAPPERS = ("torch.nn.parallel", "torch._dynamo", "torch.distributed.algorithms")
COUNTER = "num_batches_tracked"
_STATISTICS = ("running_mean", "running_var", COUNTER)


def is_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def holds_back_gradients(module: Any) -> bool:
    """Whether this FSDP2 module has gradients that it will reduce only in a later pass."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [
        getattr(state, "_fsdp_param_group", None)
    ]
    return any(
        getattr(group, "_partial_reduce_output", None) is not None
        or any(
            getattr(each, "unsharded_accumulated_grad", None) is not None
            or (hasattr(each, "_unsharded_param") and each._unsharded_param.grad is not None)
            for each in group.fsdp_params
        )
        for group in filter(None, groups)
    )


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def has_compiled() -> bool:
    """Whether ``torch.compile`` has made kernels in this process."""
    return "torch._inductor.compile_fx" in sys.modules


def share_buffers(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Broadcast the buffers now, if DDP's next pass would, and mark those that it changes."""
    due, ddp.require_forward_param_sync = ddp.require_forward_param_sync, True
    if ddp.will_sync_module_buffers():
        buffers = list(ddp.module.buffers())
        before = clone_all(buffers)
        ddp._sync_buffers()
        flags = [unequal.any().to(ddp.device) for unequal in map(torch.ne, buffers, before)]
        changed = compress(buffers, torch.stack(flags).tolist())  # one wait for the device
        torch.autograd.graph.increment_version(list(changed))
    ddp.require_forward_param_sync = due


def has_scheduler(optimizer: object) -> bool:
    return hasattr(getattr(optimizer, "step", None), "_wrapped_by_lr_sched")


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


def is_wrapper(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_WRAPPERS)


def wrapped_by(module: nn.Module) -> list[str]:
    """The names under which a wrapper holds what it wraps."""
    return [name for name in _WRAPPED if name in module._modules] if is_wrapper(module) else []


def statistics_of(module: nn.Module) -> list[str]:
    """The buffers that torch's own layers write in every pass."""
    if isinstance(module, _NormBase):
        return [name for name in _STATISTICS if name in module._buffers]
    if isinstance(module, _SpectralNorm):
        return list(module._buffers)
    hooks = module._forward_pre_hooks.values()
    spectral = [h.name for h in hooks if type(h).__name__ == "SpectralNorm"]  # type: ignore[attr-defined]
    return [f"{name}_{vector}" for name in spectral for vector in "uv"]


def kept_by_torch(module: nn.Module) -> set[str]:
    """The names of its tables and statistics, and of what is made afresh from its parameters."""
    names = {*_MODULES_OWN, *statistics_of(module)}
    if isinstance(module, nn.RNNBase):
        names |= {"_flat_weights", "_flat_weight_refs"}
    for hook in module._forward_pre_hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils"):
            names.add(getattr(hook, "name", None) or getattr(hook, "_tensor_name", ""))
    return names
