"""Which of a state's tensors are weights, for the writer's check that they are finite."""

from collections.abc import Mapping

from torch import nn

from ..store.finite import Role
from . import objects, sharding
from .capture import Captured
from .layout import Shard


class Weights:
    """Walks the modules only when the layout changes, to spare the training thread."""

    def __init__(self) -> None:
        self._shards: list[Shard] = []
        self._roles: dict[str, Role] = {}

    def roles(self, state: Mapping[str, object], captured: Captured) -> dict[str, Role]:
        if captured.layout.shards != self._shards:
            self._roles = _roles(state, captured)
            self._shards = captured.layout.shards
        return self._roles


def _roles(state: Mapping[str, object], captured: Captured) -> dict[str, Role]:
    modules = objects.parameters_by_path(state).values()
    parameters = [p for held in modules for p in held.values()]
    parameters += [value for value in state.values() if isinstance(value, nn.Parameter)]
    for optimizer in captured.optimizers:
        parameters += [p for group in optimizer.param_groups for p in group["params"]]
    # By address, which also finds them in a `state_dict()` that stands for its module.
    at = {
        sharding.local(p).data_ptr(): Role.TRAINED if p.requires_grad else Role.FROZEN
        for p in parameters
        if not nn.parameter.is_lazy(p)
    }
    pairs = zip(captured.layout.shards, captured.tensors, strict=True)
    return {s.tensor.name: at[t.data_ptr()] for s, t in pairs if t.data_ptr() in at}
