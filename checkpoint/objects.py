"""The live objects that a state holds: modules, optimizers and others with a `state_dict`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from .errors import CheckpointError
from .values import PerRank


def check_state(state: object) -> None:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise CheckpointError(
            f"state must be a dict with string keys, such as {{'model': model}}; "
            f"got a {type(state).__name__}"
        )


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def stateful_objects(value: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every object with a `state_dict` inside nested containers, with its path."""
    if isinstance(value, PerRank):
        yield from stateful_objects(value.value, path)
    elif is_stateful(value):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if not isinstance(item, int | float | str):
                yield from stateful_objects(item, f"{path}/{key}" if path else str(key))


def plain_keys(module: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map a module's keys to what they would be without DDP's and `torch.compile`'s wrappers."""

    def plain(key: str) -> str:
        if "module." not in key and "_orig_mod." not in key:
            return key
        kept = []
        owner: nn.Module | None = module
        for part in key.split("."):
            parallel = isinstance(owner, nn.parallel.DistributedDataParallel | nn.DataParallel)
            if part not in ("_orig_mod", "_checkpoint_wrapped_module") and not parallel:
                kept.append(part)
            owner = None if owner is None else owner._modules.get(part)
        return ".".join(kept)

    return {key: plain(key) for key in keys}


def module_state(module: nn.Module) -> dict[str, Any]:
    """A module's `state_dict`, holding the parameters themselves where it can."""
    if type(module).state_dict is nn.Module.state_dict:
        return module.state_dict(keep_vars=True)
    return module.state_dict()  # An override may take no arguments.


def parameters_by_path(state: Mapping[str, object]) -> dict[str, dict[str, nn.Parameter]]:
    """The parameters of each module in a state, under their plain keys."""
    found = {}
    for path, module in stateful_objects(state):
        if isinstance(module, nn.Module):
            parameters = dict(module.named_parameters())
            keys = plain_keys(module, parameters)
            found[path] = {keys[key]: parameter for key, parameter in parameters.items()}
    return found
