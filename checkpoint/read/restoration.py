"""Match stored entries with live state: find a place for every tensor, then load the objects."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .. import private
from ..errors import CheckpointError, DamagedError, listing
from ..memory import pages
from ..state import objects, sharding, subclasses, values
from ..state.capture import GRADIENTS
from ..state.layout import KEPT, OWN, Node, StateLayout, TensorInfo
from . import modules, moments
from .modules import writable

Finish = Callable[[], Any]
"""Gives a restored value, and loads it into its live object, once the tensors are filled."""


class Target(NamedTuple):
    """Where this rank's box of a stored tensor goes."""

    tensor: torch.Tensor
    offset: tuple[int, ...]
    live: bool


class Restoration:
    """Making one changes nothing, and fails if the entries do not fit the state.

    Fill `targets`, or add to `copies` what will fill them, and then call `apply`. Stored entries
    that `state` does not name are left out.
    """

    def __init__(
        self,
        entries: Mapping[str, Node],
        tensors: Mapping[str, TensorInfo],
        state: Mapping[str, object],
        *,
        gradients: bool = False,
    ) -> None:
        objects.check_state(state)
        self.targets: dict[str, Target] = {}
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # Destination and source.
        self._state = state
        self._infos = tensors
        if isinstance(state, objects.Described):
            entries = {OWN: values.mapping_node({}), **entries}
            state.fit(values.decode(entries[OWN], self._placeholder))
        self._placed: dict[str, torch.Tensor] = {}
        self._same_type: dict[int, bool] = {}  # as it was stored, by a live tensor's id
        self._claims = pages.Claims()
        self._budget = pages.Budget()
        self._neighbours: list[torch.Tensor] | None = None
        self._problems = [
            f"{name!r} is not stored; the stored entries are {listing(list(map(repr, entries)))}"
            for name in state
            if name not in entries
        ]
        self._finishes = {
            name: self._bind(entries[name], state[name], name)
            for name in _objects_first(state, state)
            if name in entries
        }
        self._gradients: list[tuple[nn.Parameter, Finish]] = []
        if gradients and GRADIENTS in entries and not self._problems:
            self._bind_gradients(entries[GRADIENTS])
        if self._problems:
            problems = listing(self._problems, "\n  ")
            raise CheckpointError(f"the stored state does not fit this one:\n  {problems}")

    @classmethod
    def of_layout(
        cls, layout: StateLayout, state: Mapping[str, object], *, gradients: bool = False
    ) -> "Restoration":
        """For a snapshot or a peer's state, whose shards are taken as they are."""
        infos = {shard.tensor.name: shard.tensor for shard in layout.shards}
        restoration = cls(layout.entries, infos, state, gradients=gradients)
        for shard in layout.shards:
            if (target := restoration.targets.get(shard.tensor.name)) is None:
                continue
            if (target.offset, target.tensor.shape) != (shard.offset, shard.shape):
                raise CheckpointError(
                    f"{shard.tensor.name} is sharded differently: {list(shard.shape)} of it at "
                    f"{list(shard.offset)} came, and this rank holds {_shape(target.tensor)} at "
                    f"{list(target.offset)}"
                )
            if not target.live:
                pages.prefer_huge(target.tensor)
        return restoration

    def apply(self) -> None:
        pages.copy_all(self.copies)
        # The finishes refer back to this object, so it lasts until Python next collects cycles.
        self.copies, self.targets = [], {}
        for name, finish in self._finishes.items():
            try:
                with torch.no_grad():
                    value = finish()
            except (ValueError, TypeError, LookupError, RuntimeError) as error:
                why = f"{type(error).__name__}: {error}"
                raise CheckpointError(f"{name!r} refused its stored state: {why}") from error
            if value is not self._state[name] and isinstance(self._state, MutableMapping):
                self._state[name] = value
        for parameter, finish in self._gradients:
            parameter.grad = finish()

    def _bind(self, node: Node, live: Any, path: str, in_place: bool = True) -> Finish:
        """Without `in_place`, `live` only shows which devices and sharding the result needs."""
        if node is KEPT:
            return lambda: live
        tag, body = values.untag(node)
        if isinstance(live, values.PerRank):
            value = self._bind(body if tag == "per_rank" else node, live.value, path, in_place)
            return _then(value, live, lambda marked, value: setattr(marked, "value", value))
        if tag == "per_rank":
            return self._bind(body, live, path, in_place)
        if isinstance(live, nn.Module):
            return self._bind_module(node, live, path)
        if isinstance(live, Optimizer):
            return self._bind_optimizer(node, live, path)
        if objects.is_stateful(live):
            state = self._bind(node, objects.state_of(live), path, False)
            schedules = isinstance(getattr(live, "scheduler", live), LRScheduler)
            if schedules and isinstance(self._state, objects.Described):
                # A job's script may have changed its kind, which the job sees to afterwards.
                return _then(state, live, lambda s, got: s.load_state_dict(s.state_dict() | got))
            return _then(state, live)
        if tag == "tensor":
            return self._bind_tensor(body, live, path, in_place)
        nodes = values.children(node)
        if nodes is not None and isinstance(live, MutableMapping | list | tuple):
            return self._bind_container(node, nodes, live, path, in_place)
        self._require_plain(live, path)
        for name in values.tagged(node, "tensor", "ndarray"):
            self._place(name, None, False)
        values.decode(node, self._placed.__getitem__)  # Fail now, while nothing has changed.
        return lambda: values.decode(node, self._placed.__getitem__)

    def _bind_tensor(self, name: str, live: Any, path: str, in_place: bool) -> Finish:
        tensor = self._place(name, live, in_place)
        if in_place and isinstance(live, torch.Tensor):
            self._same_type[id(live)] = live.dtype == tensor.dtype
        # Others refer to a parameter, and the state's own dict may be thrown away after the call.
        lasting = isinstance(live, nn.Parameter) or (torch.is_tensor(live) and path in self._state)
        if tensor is live or not in_place or not lasting or not self._claims.take(live):
            return lambda: tensor
        if tensor.shape != live.shape:
            self._problems.append(f"{path}: {_shape(tensor)} stored, {_shape(live)} here")
        return lambda: live.copy_(tensor)

    def _bind_container(
        self, node: Node, nodes: dict[Any, Node], live: Any, path: str, in_place: bool
    ) -> Finish:
        held = live if isinstance(live, Mapping) else dict(enumerate(live))
        for key in held.keys() - nodes.keys():
            self._require_plain(held[key], f"{path}/{key}")
        finishes = {
            key: self._bind(nodes[key], held.get(key), f"{path}/{key}", in_place)
            for key in _objects_first(nodes, held)
        }
        tag, body = values.untag(node)
        hollow = {tag: [body[0], []] if tag == "default_dict" else []}
        empty = values.decode(hollow, self._placed.__getitem__)

        def finish() -> object:
            items = {key: finishes[key]() for key in nodes}
            if tag == "tuple":
                return tuple(items.values())
            kind = list if tag == "list" else MutableMapping
            result: Any = live if in_place and isinstance(live, kind) else empty
            result.clear()
            if tag == "list":
                result.extend(items.values())
            else:
                result.update(items)
            return result

        return finish

    def _require_plain(self, live: object, path: str) -> None:
        self._problems += [f"{at} is not stored" for at, _ in objects.stateful_objects(live, path)]

    def _bind_module(self, node: Node, module: nn.Module, path: str) -> Finish:
        state = objects.module_state(module)
        keys = objects.plain_keys(module, state)
        nodes = values.children(node) or {}
        finishes, described = {}, isinstance(self._state, objects.Described)
        for key, live in state.items():
            at = f"{path}/{keys[key]}"
            if keys[key] not in nodes:
                if not (described and objects.is_left_to_owner(live)):
                    self._problems.append(f"{at}: not stored, {_shape(live)} here")
                continue
            if (child := nodes.pop(keys[key])) is KEPT:
                continue
            if nn.parameter.is_lazy(live):
                live = None  # A lazy module takes its shapes from what it loads.
            elif isinstance(live, torch.Tensor) and not key.endswith(private.EXTRA_STATE):
                if live.is_meta:
                    self._problems.append(f"{at}: on the meta device; call to_empty() first")
                    continue
                if self._stored_shape(child) != _shape(live) and not modules.resizes(module, key):
                    self._problems.append(
                        f"{at}: {self._stored_shape(child)} stored, {_shape(live)} here"
                    )
                    continue
            finishes[key] = self._bind(child, live, at, isinstance(live, torch.Tensor))
        for key, child in nodes.items():
            self._problems.append(f"{path}/{key}: {self._stored_shape(child)} stored, none here")
        return _then(
            lambda: {key: finish() for key, finish in finishes.items()},
            module,
            lambda module, loaded: modules.load(module, state, loaded),
        )

    def _bind_optimizer(self, node: Node, optimizer: Optimizer, path: str) -> Finish:
        live = subclasses.opened(optimizer.state_dict())
        nodes = values.children(node) or {}
        if not {"state", "param_groups"} <= live.keys():
            return _then(self._bind(node, live, path, False), optimizer)
        by_path = objects.parameters_by_path(self._state).items()
        named = {f"{at}/{key}": value for at, held in by_path for key, value in held.items()}
        matched, problems = moments.match(optimizer, nodes, self._info, named, path)
        self._problems += problems
        parameters = moments.parameters_of(optimizer)
        for index, parameter in parameters.items():
            for key, name in moments.tensors_in(matched.get(index)).items():
                held = live["state"].get(index, {}).get(key)
                if isinstance(held, torch.Tensor) and held.shape == self._info(name).shape:
                    self._place(name, held, True)
                elif key != "step":
                    self._place(name, parameter, False)
        reordered = values.mapping_node(nodes | {"state": values.mapping_node(matched)})
        state = self._bind(reordered, live, path, False)
        return _then(state, optimizer, partial(moments.load, same_type=self._same_type))

    def _bind_gradients(self, node: Node) -> None:
        stored = values.children(node) or {}
        for path, parameters in objects.parameters_by_path(self._state).items():
            for key, child in (values.children(stored.get(path)) or {}).items():
                if key in parameters:
                    finish = self._bind(child, parameters[key], f"{path}/{key}", False)
                    self._gradients.append((parameters[key], finish))

    def _place(self, name: str, live: object, in_place: bool) -> torch.Tensor:
        """Choose the tensor that receives `name`: `live` itself if it can, else one like it."""
        info = self._info(name)
        if name in self._placed:
            return self._placed[name]
        dtype = getattr(torch, info.dtype)
        if not isinstance(live, torch.Tensor) or live.is_meta or nn.parameter.is_lazy(live):
            tensor = self._fresh(info, None)
        elif live.shape != info.shape:
            tensor = self._fresh(info, live)
        elif in_place and live.dtype == dtype and writable(live) and self._claims.take(live):
            tensor = live
        else:
            tensor = torch.empty_like(live, dtype=dtype)
        self._placed[name] = tensor
        offset = sharding.offset(tensor)
        self.targets[name] = Target(sharding.local(tensor), offset, tensor is live)
        return tensor

    def _fresh(self, info: TensorInfo, like: torch.Tensor | None) -> torch.Tensor:
        if info.split is not None:
            if self._neighbours is None:
                held = objects.parameters_by_path(self._state).values()
                self._neighbours = [p for m in held for p in m.values() if sharding.is_sharded(p)]
            neighbours = [like] if sharding.is_sharded(like) else self._neighbours
            if neighbours and (tensor := sharding.empty_among(info, neighbours)) is not None:
                return tensor
        device = None if like is None else like.device
        if like is None and info.accelerator:
            device = torch.accelerator.current_accelerator(check_available=True)
        return self._budget.empty(info.dtype, info.shape, device or "cpu")

    def _placeholder(self, name: str) -> torch.Tensor:
        info = self._info(name)
        return pages.Budget().empty(info.dtype, info.shape)

    def _info(self, name: object) -> TensorInfo:
        if not isinstance(name, str) or name not in self._infos:
            raise DamagedError(f"the tensor {name!r} is named but not stored")
        return self._infos[name]

    def _stored_shape(self, node: Node) -> str:
        tag, name = values.untag(node)
        return str(list(self._info(name).shape)) if tag == "tensor" else "a value"


def _objects_first(keys: Iterable[Any], live: Mapping[Any, object]) -> list[Any]:
    """A module has the first claim on its memory, which a plain dict may alias."""
    return sorted(keys, key=lambda k: (k == OWN, not any(objects.stateful_objects(live.get(k)))))


def _shape(value: object) -> str:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return "a value"
    return str(list(value.shape))


def _then(state: Finish, live: Any, load: Callable[[Any, Any], None] = objects.load) -> Finish:
    def finish() -> object:
        load(live, state())
        return live

    return finish
