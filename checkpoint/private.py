"""Every private name of torch that this package relies on. A test holds what each one means."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

# What torch.compile, activation checkpointing and FSDP1 put into the keys of a `state_dict`.
COMPILED, CHECKPOINTED, FSDP1 = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
EXTRA_STATE = "_extra_state"  # The end of the key of what `get_extra_state` gives.

write_count: Callable[[Tensor], int] = attrgetter("_version")
local_part: Callable[[Any], Tensor] = attrgetter("_local_tensor")  # Without `to_local`'s autograd.
# Unlike the public iterators, these are cheap and keep what is registered twice.
own_buffers: Callable[[nn.Module], Mapping[str, Tensor | None]] = attrgetter("_buffers")
children: Callable[[nn.Module], Mapping[str, nn.Module | None]] = attrgetter("_modules")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # What it is a view of.
copy_each = torch._foreach_copy_
# Unlike `data_ptr()`, it leaves memory that is copied on write shared.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def lazy_storage(tensor: Tensor) -> int:
    """An id for a storage whose memory is copied on write, and 0 for any other."""
    is_lazy = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return int(tensor.untyped_storage()._cdata) if is_lazy else 0


def storage_and_holders(tensor: Tensor) -> tuple[int, int]:
    """An id for its storage, and how many tensors hold that."""
    storage = tensor.untyped_storage()  # This object holds it too.
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1


def fsdp_views(module: Any) -> list[Tensor]:
    """The flat views through which FSDP2 reads the shards of this module."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each._sharded_param_data for group in groups if group for each in group.fsdp_params]


def local_offset(sharded: Any) -> tuple[int, ...]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as locate

    return tuple(map(int, locate(sharded.shape, sharded.device_mesh, sharded.placements)[1]))


def store_of(group: Any) -> Any:
    """Old versions have no public way to it."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def takes_step_hooks(optimizer: object) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def checks_shapes_as_torch_does(module: nn.Module) -> bool:
    return type(module)._load_from_state_dict.__module__.startswith("torch.nn.")


def only_copies_on_load(module: nn.Module) -> bool:
    """Whether `load_state_dict` does no more for this module itself than to fill its tensors."""
    hooks = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
    methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state", "state_dict")
    return not any(getattr(module, name) for name in hooks) and all(
        getattr(type(module), name) is getattr(nn.Module, name) for name in methods
    )
