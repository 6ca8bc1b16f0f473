"""Gives a restored state the settings of the script that goes on from it.

A setting has changed if the script begins with another value than the stored run's script did.
What a run has done to its own settings since is state, and stays.
"""

import copy
import inspect
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from torch.optim import Optimizer, RMSprop, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paft.checkpoint.internal import moments, objects
from paft.compat.modules import MILESTONES
from paft.training.state import settings
from paft.training.state.inventory import Inventory
from paft.training.state.settings import CHILDREN, label

_STOCK = [getattr(lr_scheduler, name) for name in lr_scheduler.__all__]
_RATES = ("lr", "initial_lr", "max_lr")
_SCHEDULED = {"lr", "betas", "momentum", *moments.ADDED} - {"param_names"}
# Those of torch's schedulers, which no step changes. They also tell one kind from another.
_ARGUMENTS = {
    *(key for kind in _STOCK for key in inspect.signature(kind).parameters),
    MILESTONES,
} - {"last_epoch", "verbose"}
_KERNELS = ("foreach", "fused", "capturable", "differentiable")  # these place the moments


class Retuning:
    """Make it before anything is loaded."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory, self._holders = inventory, settings.holders(inventory)
        self.script, self.first_rates = self._describe(), self.rates
        self._schedulers = _schedulers(self._holders)
        self._starts = {path: copy.deepcopy(s.state_dict()) for path, s in self._schedulers.items()}
        self._groups = [
            [_settings_in(group, optimizer) for group in optimizer.param_groups]
            for optimizer in inventory.optimizers
        ]
        self._values = {
            path: {k: copy.deepcopy(v) for k, v in settings.items_of(holder) if settings.spell(v)}
            for path, holder in self._holders.items()
        }

    @property
    def rates(self) -> list[float]:
        return [rate for optimizer in self._inventory.optimizers for rate in _rates(optimizer)]

    def is_new(
        self, name: str, keys: Collection[object] | None, unused: list[Collection[object]]
    ) -> bool:
        """Whether an entry begins as the script made it, in a run that starts from another's.

        ``keys`` are those stored under its name, and ``unused`` those of the entries that the
        script lacks. A scheduler that has only been renamed is not new.
        """
        if name in self._starts:
            return _shape(self._starts[name]) not in map(_shape, unused if keys is None else [keys])
        holder = self._holders.get(name)
        return keys is None and type(holder) is dict and not any(objects.stateful_objects(holder))

    def unrecorded(self) -> dict[str, str]:
        """For a checkpoint with no record of its script: those values that no schedule moves."""
        moving = tuple(f"{name} " for name in ("lr", "betas", "momentum") if self._schedulers)
        loaded = settings.of_optimizers(self._inventory)
        still = {name: text for name, text in loaded.items() if not name.startswith(moving)}
        now = settings.of_state(self._inventory)
        stock = (path for path, each in self._schedulers.items() if moments.is_stock(each))
        return still | {name: now[name] for path in stock for name in _arguments(now, path)}

    def other_kinds(self, first: Mapping[str, str]) -> list[str]:
        """The schedulers that take other arguments than the stored run's did."""
        return [
            path
            for path in self._schedulers
            if any(name.endswith(f" of {path}") for name in first)
            and _arguments(first, path) != _arguments(self.script, path)
        ]

    def replace(self, paths: Collection[str]) -> None:
        """Take these schedulers to the position of those whose state they have loaded."""
        for number in range(len(self._groups)):
            if not self._of(number).keys().isdisjoint(paths):
                self._replay(number) if self._can_replay(number) else self._rewind(number)
        for path in paths:
            scheduler = self._schedulers[path]
            for key in scheduler.state_dict().keys() - self._starts[path].keys():
                vars(scheduler).pop(key, None)

    def changes(self, first: Mapping[str, str], *, preloaded: bool) -> tuple[list[str], list[str]]:
        """The changed settings of optimizers and schedulers, and those of the rest of `state`.

        With ``preloaded``, either script began from a state that it had loaded by itself.
        """
        loaded, script = self._describe(), self.script
        optimizers = set(map(label, range(len(self._groups))))
        tuned: list[str] = []
        others: list[str] = []
        for name, value in script.items():
            key, _, owner = name.partition(" of ")
            was, now = first.get(name, value), loaded.get(name, value)
            derived = key == "lr" and f"initial_lr of {owner}" in script.keys() & first.keys()
            if value in (was, now) or not owner or key in _KERNELS or derived:
                continue
            if was == now or (owner in optimizers and not preloaded):
                (tuned if owner in optimizers or owner in self._schedulers else others).append(name)
        marks = [f"initial_lr of {owner}" for owner in sorted(optimizers)]  # of a scheduler
        return tuned + [name for name in marks if (name in script) != (name in first)], others

    def apply(self, changed: Collection[str]) -> None:
        """For the run that stored the state."""
        self._set_values(changed)
        for number in range(len(self._groups)):
            if self._set_groups(number, changed) and self._can_replay(number):
                self._replay(number)

    def align(self, lacking: Collection[str]) -> None:
        """An import may have an optimizer without its scheduler, or the reverse.

        Many schedulers multiply the last rate, so that must be the one of their position.
        """
        paths = dict(objects.stateful_objects(self._inventory.entries))
        new = {id(paths[path]) for path in lacking if path in paths}
        for number, optimizer in enumerate(self._inventory.optimizers):
            parts = optimizer, *map(paths.get, self._of(number))
            if not new.isdisjoint(map(id, parts)) and self._can_replay(number):
                self._replay(number)

    def fork(
        self, changed: Collection[str], new: Collection[str], left: int, *, anew: bool
    ) -> None:
        """For a new run of ``left`` steps, whose ``new`` entries were not stored.

        With ``anew``, a rate that the old run's own loop or its metrics had moved goes back.
        """
        for path, values in self._values.items():
            if isinstance(holder := self._holders[path], dict):
                holder.update({k: copy.deepcopy(v) for k, v in values.items() if k not in holder})
        self._set_values(changed)
        for number, optimizer in enumerate(self._inventory.optimizers):
            own, loaded = self._of(number), _rates(optimizer)
            differs = self._set_groups(number, changed)
            follows_metrics = all(isinstance(s, ReduceLROnPlateau) for s in own.values())
            if not own.keys().isdisjoint(new) or (follows_metrics and (anew or differs)):
                self._rewind(number)
            # No record shows a function, such as LambdaLR's, so torch's are always replayed.
            elif self._can_replay(number) and (differs or all(map(moments.is_stock, own.values()))):
                try:
                    self._replay(number)
                    over = not any(_rates(optimizer)) or any(_ends(s, left) for s in own.values())
                except ValueError:  # OneCycleLR's, past its last step
                    differs = over = True
                if over and (differs or _rates(optimizer) != loaded):
                    self._rewind(number)

    def _describe(self) -> dict[str, str]:
        return settings.of_optimizers(self._inventory) | settings.of_state(self._inventory)

    def _of(self, number: int) -> dict[str, Any]:
        optimizer = self._inventory.optimizers[number]
        return {p: s for p, s in self._schedulers.items() if optimizer in objects.optimizers_in(s)}

    def _set_values(self, changed: Collection[str]) -> None:
        for path, values in self._values.items():
            holder = self._holders[path]
            names = [key for key in values if f"{key} of {path}" in changed]
            if names and isinstance(holder, dict):
                holder.update({key: copy.deepcopy(values[key]) for key in names})
            elif names:
                state = holder.state_dict()
                own = {key: copy.deepcopy(values[key]) for key in names if key in state}
                holder.load_state_dict({**state, **own})

    def _set_groups(self, number: int, changed: Collection[str]) -> bool:
        """True if the rates or their schedule are among the changes."""
        optimizer, owners = self._inventory.optimizers[number], self._of(number)
        keys = {name.partition(" of ")[0] for name in changed if name.endswith(label(number))}
        keys |= _SCHEDULED if keys.intersection(_RATES) else set()
        extra = {"amsgrad", "centered", *(["momentum"] if isinstance(optimizer, RMSprop) else [])}
        for group, first in zip(optimizer.param_groups, self._groups[number], strict=False):
            if any(first.get(key) and not group.get(key) for key in keys & extra):
                for parameter in group["params"]:  # torch makes a parameter's moments all at once
                    optimizer.state.pop(parameter, None)
            _put(group, first, keys)
        return "lr" in keys or any(name.partition(" of ")[2] in owners for name in changed)

    def _rewind(self, number: int) -> None:
        groups = self._inventory.optimizers[number].param_groups
        for group, first in zip(groups, self._groups[number], strict=False):
            _put(group, first, _SCHEDULED)
        for path, scheduler in self._of(number).items():
            scheduler.load_state_dict(copy.deepcopy(self._starts[path]))

    def _can_replay(self, number: int) -> bool:
        own, groups = self._of(number).values(), self._inventory.optimizers[number].param_groups
        return bool(own) and all(map(_is_blind, own)) and len(groups) == len(self._groups[number])

    def _replay(self, number: int) -> None:
        """Step the script's schedulers from their start to where the stored ones were."""
        counts = {
            scheduler: _position(scheduler.state_dict()) - _position(self._starts[path])
            for path, scheduler in self._of(number).items()
        }
        self._rewind(number)
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for done in range(max(counts.values())):
                for scheduler, count in counts.items():
                    if done < count:
                        scheduler.step()


def _schedulers(holders: Mapping[str, Any]) -> dict[str, Any]:
    """Without Accelerate's wrapper, and without those that another of them steps."""
    found = {path: getattr(holder, "scheduler", holder) for path, holder in holders.items()}
    found = {
        path: each
        for path, each in found.items()
        if objects.is_stateful(each) and isinstance(getattr(each, "optimizer", None), Optimizer)
    }
    inner = {id(child) for each in found.values() for child in getattr(each, CHILDREN, ())}
    return {path: each for path, each in found.items() if id(each) not in inner}


def _arguments(described: Collection[str], path: str) -> set[str]:
    parts = ((name, *name.partition(" of ")[::2]) for name in described)
    return {n for n, key, owner in parts if owner == path and key.split(".")[-1] in _ARGUMENTS}


def _shape(keys: Collection[object]) -> set[object]:
    """What tells one kind of scheduler's state from another's, in any version of torch."""
    return {key for key in keys if key == CHILDREN or not str(key).startswith("_")} - {"verbose"}


def _is_blind(scheduler: object) -> bool:
    """Whether its rates follow from its number of steps, with no metric."""
    with suppress(TypeError):
        if isinstance(scheduler, LRScheduler):
            return inspect.signature(scheduler.step).bind() is not None
    return False


def _position(state: Mapping[str, Any]) -> int:
    positions = [*map(_position, state.get(CHILDREN, ())), state.get("last_epoch")]
    return max((int(each) for each in positions if each is not None), default=0)


def _ends(scheduler: LRScheduler, left: int) -> bool:
    """Whether its length has been used up, or is just that of the new run."""
    state = scheduler.state_dict()
    last = state[CHILDREN][-1] if CHILDREN in state else state
    lengths = [last[key] for key in ("T_max", "total_iters", "total_steps") if key in last]
    lead = max(state.get(MILESTONES, [0]))
    return any(lead + length <= _position(state) or lead + length == left for length in lengths)


def _settings_in(group: Mapping[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    names = _SCHEDULED.union(optimizer.defaults)
    return {k: copy.deepcopy(v) for k, v in group.items() if k in names and settings.spell(v)}


def _put(group: dict[str, Any], first: Mapping[str, Any], keys: Collection[str]) -> None:
    for key in keys:
        if key in first:
            group[key] = copy.deepcopy(first[key])
        elif key in moments.ADDED:
            group.pop(key, None)


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]
