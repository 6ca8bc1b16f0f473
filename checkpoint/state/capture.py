"""Turn live state into a layout and a flat list of this rank's tensors. Nothing is copied."""

import enum
import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn
from torch.optim import Optimizer

from .. import private
from ..errors import CheckpointError
from . import objects, sharding, subclasses, values
from .layout import DTYPES, OWN, Node, Role, Shard, StateLayout, TensorInfo

GRADIENTS = "gradients"
_DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}


class Changes(enum.Enum):
    """When a tensor may next be written, which decides how soon it must be copied."""

    ANY_TIME = enum.auto()
    AT_STEP = enum.auto()
    FROZEN = enum.auto()


class Captured(NamedTuple):
    layout: StateLayout
    tensors: list[torch.Tensor]
    changes: list[Changes]
    optimizers: list[Optimizer]
    device: torch.device | None  # A GPU that holds some of the tensors.
    owners: list[torch.Tensor]  # The state's own tensors, whose memory `tensors` alias.

    @property
    def nbytes(self) -> int:
        """Of the buffer that it needs."""
        return self.layout.addresses[-1]


@contextmanager
def no_collections() -> Iterator[None]:
    """A large state makes enough objects to set off passes over the whole process's heap."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@no_collections()
def flatten(state: Mapping[str, object], *, gradients: bool = False) -> Captured:
    """Describe `state`. The tensors alias the live ones, and tied ones appear once."""
    objects.check_state(state)
    described = state if isinstance(state, objects.Described) else None
    walk = _Walk(described is not None)
    if gradients:
        if GRADIENTS in state:
            raise CheckpointError(f"gradients=True uses the key {GRADIENTS!r}; rename that entry")
        grads = {
            path: {key: parameter.grad for key, parameter in parameters.items()}
            for path, parameters in objects.parameters_by_path(state).items()
        }
        state = {**state, GRADIENTS: grads}
    try:
        entries = {name: values.encode(value, name, walk.other) for name, value in state.items()}
    except RecursionError:
        raise CheckpointError("cannot store a state that contains itself") from None
    if described is not None:
        walk.written.update(described.written())
        walk.frozen.update(described.steady())
        if entries[OWN] == values.mapping_node({}):
            del entries[OWN]
    changes = [walk.changes(source) for source in walk.sources]
    stand_ins = {} if described is None else described.stand_ins()
    for at, source in enumerate(walk.sources if stand_ins else ()):
        if changes[at] is Changes.ANY_TIME and id(source) in stand_ins and _is_plain(source):
            walk.tensors[at], changes[at] = stand_ins[id(source)], Changes.FROZEN
    layout = StateLayout(entries, walk.labelled_shards())
    device = next((tensor.device for tensor in walk.tensors if tensor.is_cuda), None)
    return Captured(layout, walk.tensors, changes, walk.optimizers, device, walk.owners)


def roles_of(state: Mapping[str, object], captured: Captured) -> dict[str, Role]:
    """Which of the tensors are weights, for the writer's check that those are finite."""
    modules = objects.parameters_by_path(state).values()
    parameters = [p for held in modules for p in held.values()]
    parameters += [value for value in state.values() if isinstance(value, nn.Parameter)]
    for optimizer in captured.optimizers:
        parameters += [p for group in optimizer.param_groups for p in group["params"]]
    # By address, which also finds them in a `state_dict()` that stands for its module.
    at = {
        _start(sharding.local(p)): Role.TRAINED if p.requires_grad else Role.FROZEN
        for p in parameters
        if not nn.parameter.is_lazy(p)
    }
    pairs = zip(captured.layout.shards, captured.tensors, strict=True)
    return {s.tensor.name: at[_start(t)] for s, t in pairs if _start(t) in at}


class _Walk:
    def __init__(self, described: bool) -> None:
        self._described = described
        self.shards: list[Shard] = []
        self.tensors: list[torch.Tensor] = []
        self.sources: list[torch.Tensor] = []
        self.owners: list[torch.Tensor] = []
        self.optimizers: list[Optimizer] = []
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        # These hold the ids of tensors, which the modules and optimizers keep alive.
        self._stepped: set[int] = set()
        self.written: set[int] = set()
        self._buffers: set[int] = set()
        self.frozen: set[int] = set()
        self._parameter_of: dict[int, int] = {}
        self._paths: dict[int | None, str] = {}

    def labelled_shards(self) -> list[Shard]:
        """The shards, with each moment's parameter named: an optimizer may precede its model."""
        paths = map(self._paths.get, map(self._parameter_of.get, map(id, self.sources)))
        return [
            Shard(replace(shard.tensor, parameter=path), shard.offset, shard.shape)
            if path
            else shard
            for shard, path in zip(self.shards, paths, strict=True)
        ]

    def changes(self, source: torch.Tensor) -> Changes:
        if id(source) in self.written:
            return Changes.ANY_TIME
        if id(source) in self._stepped:
            return Changes.AT_STEP
        return Changes.FROZEN if id(source) in self.frozen else Changes.ANY_TIME

    def other(self, value: Any, path: str) -> Node:
        if isinstance(value, torch.Tensor):
            return {"tensor": self._tensor(value, path)}
        if isinstance(value, values.PerRank):
            return {"per_rank": values.encode(value.value, path, self.other)}
        if isinstance(value, nn.Module):
            return self._module(value, path)
        if isinstance(value, Optimizer):
            return self._optimizer(value, path)
        if objects.is_stateful(value):
            return values.encode(objects.state_of(value), path, self.other)
        if type(value) is np.ndarray and value.dtype.name in DTYPES and value.dtype.isnative:
            return {"ndarray": self._tensor(torch.from_numpy(value.copy()), path)}
        return values.refuse(value, path)

    def _module(self, module: nn.Module, path: str) -> Node:
        for part in module.modules():
            self._buffers.update(map(id, private.own_buffers(part).values()))
            self.owners += private.fsdp_views(part)
            # Its forward pass rescales rows of the weight in place.
            if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.max_norm is not None:
                self.written.add(id(part.weight))
        state = objects.module_state(module)
        keys = objects.plain_keys(module, state)
        # Other modules without gradients, such as an average or a target network, are not at rest.
        trained = path.partition("/")[0] == "model"
        for key, value in state.items():
            if isinstance(value, nn.Parameter):
                self._paths.setdefault(id(value), f"{path}/{keys[key]}")
                if trained and not value.requires_grad:
                    self.frozen.add(id(value))
        items = (
            (keys[key], value)
            for key, value in state.items()
            if not (self._described and objects.is_left_to_owner(value))
        )
        return {"dict": values.encode_items(items, path, self.other)}

    def _optimizer(self, optimizer: Optimizer, path: str) -> Node:
        steppers = objects.optimizers_in(optimizer)
        self.optimizers += steppers
        # A schedule-free optimizer also moves the weights when its mode changes.
        moves = any(hasattr(each, "eval") for each in steppers) or not steppers
        for group in optimizer.param_groups:
            (self.written if moves else self._stepped).update(map(id, group["params"]))
        for parameter, moments in optimizer.state.items():
            if isinstance(moments, dict):
                parts = [
                    id(part) for each in moments.values() for part in subclasses.parts_of(each)
                ]
                self._stepped.update(() if moves else parts)
                self._parameter_of.update(dict.fromkeys(parts, id(parameter)))
        state = subclasses.opened(optimizer.state_dict())
        if isinstance(state.get("state"), dict):
            # Moments are listed in the order of first use, which may differ between replicas.
            order = sorted(state["state"], key=lambda key: (len(str(key)), str(key)))
            state = {**state, "state": {key: state["state"][key] for key in order}}
        return values.encode(state, path, self.other)

    def _tensor(self, source: torch.Tensor, path: str) -> str:
        plain = _is_plain(source)
        tensor = source.detach() if plain else _storable(source, path)
        split = None if plain else sharding.split(source)
        shape, dtype = tuple(tensor.shape), tensor.dtype
        # A shard may be empty on some ranks, so only its identity ties it alike on all of them.
        identity: object = id(source)
        if split is None and 0 not in shape:
            # A lazy copy is no tie, as another replica may have a real one in its place.
            identity = (_start(tensor), dtype, shape, tensor.stride(), private.lazy_storage(tensor))
        if identity in self._names:
            return self._names[identity]
        name = path
        while name in self._taken:  # The keys 1 and "1" give one path.
            name += "'"
        self._taken.add(name)
        self._names[identity] = name
        whole, offset = shape, (0,) * len(shape)
        if split is not None:
            whole, offset = tuple(source.shape), sharding.offset(source)
        is_buffer = id(source) in self._buffers
        info = TensorInfo(name, _DTYPE_NAMES[dtype], whole, is_buffer, not tensor.is_cpu, split)
        self.shards.append(Shard(info, offset, shape))
        self.tensors.append(tensor)
        self.sources.append(source)
        self.owners.append(source if split is None else private.local_part(source))
        return name


def _start(tensor: torch.Tensor) -> int:
    """As `data_ptr()`, which would copy memory that the tensor shares with a lazy copy."""
    return private.storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether `_storable` would take it as it is. Nearly all are, and this is quicker."""
    return (
        type(tensor) in values.PLAIN_TENSORS
        and tensor.layout is torch.strided
        and tensor.dtype in _DTYPE_NAMES
        and not (tensor.is_meta or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def _storable(source: torch.Tensor, path: str) -> torch.Tensor:
    if nn.parameter.is_lazy(source) or source.is_meta:
        raise CheckpointError(f"cannot store {path!r}: it has no values yet; initialise it first")
    if sharding.is_partial(source):
        raise CheckpointError(f"cannot store {path!r}, a partial sum; redistribute() it first")
    tensor = sharding.local(source)
    if type(tensor) is not torch.Tensor:
        values.refuse(tensor, path)
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in _DTYPE_NAMES:
        raise CheckpointError(
            f"cannot store {path!r}, a {tensor.layout} tensor of {tensor.dtype}; "
            "convert it with to_dense() or dequantize()"
        )
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg()
    return tensor
