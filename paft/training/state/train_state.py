"""Defines a job's state. Heals, saves and digests all take the state from here."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paft.checkpoint.internal import OWN, CheckpointError, listing, moments, objects
from paft.compat.modules import children_of, hooks_of, parameters_of
from paft.compat.tensors import lazy_copy, versions
from paft.training.errors import JobError
from paft.training.state import settings
from paft.training.state.attributes import Key, TrackedObject, Value, spell
from paft.training.state.encoding import is_storable
from paft.training.state.forward_writes import ParameterWrites, Statistics
from paft.training.state.inventory import Inventory
from paft.training.state.merging import Rule
from paft.training.state.structure import Freezing, Structure
from paft.training.state.tracker import Tracker


class TrainState:
    """The script's objects, and paft's own record of what their ``state_dict`` leaves out."""

    def __init__(self, model: object, optimizer: object, state: Mapping[str, object]) -> None:
        self.finish_reading: Callable[[], None] = lambda: None  # awaits reads in the background
        self.inventory = Inventory(model, optimizer, state)
        self.fingerprint = self.inventory.fingerprint
        self.device: torch.device = self.inventory.parameters[0].device
        self.freezing = Freezing(self.parameters)
        self.tracker = Tracker(self.warn)
        self.rules: dict[Key, list[Rule]] = {}  # how batches' writes merge; [] if no rule fits
        self.overridden: dict[str, str] = {}  # settings, in checkpoints of earlier releases
        self.replaced: list[str] = []  # constants that the last load gave other values
        self.evaluating: list[nn.Module] = []  # models that a resume has put in eval mode
        self.carried: dict[str, Any] = {}  # paft's own objects, which replicas do not compare
        self.warnings: list[str] = []  # not yet shown to the user
        self.accesses = 0  # how often the script has used a parameter's `data`
        self.torn = ""  # if a write could not be undone, the error that says so
        self._warned: set[object] = set()
        self._accessed: dict[Tensor, tuple[torch.Size, torch.dtype]] = {}
        self._unbuildable = self._refusal = ""
        self._steps = 0
        # These two follow optimizers that update the model, but that the job was not given.
        self._first_used: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._lasting: WeakSet[Optimizer] = WeakSet()

    @property
    def parameters(self) -> list[Tensor]:
        return self.inventory.parameters

    def start(self) -> None:
        """Call this when the script reaches its loop. Whatever it changes from now on is state."""
        inventory = self.inventory
        inventory.take_stock()
        roots = list(dict.fromkeys(inventory.roots.values()))
        self.settings = settings.of_optimizers(inventory) | settings.of_state(inventory)
        self._structure = Structure(roots, inventory.loose, inventory.optimizers, WeakSet())
        while held := self.tracker.modules_held(
            inventory.modules | inventory.others, inventory.named()
        ):
            inventory.held |= held
            inventory.take_stock()
        # Second models are numbered separately, so that they do not shift the model's numbers.
        self._held = Structure(list(inventory.held.values()), (), (), self._structure.local)
        self.follow()

    def entries(self, *, values: bool = True) -> objects.Described:
        """Return the state to store or send. Without ``values``, leave out tracked attributes,
        which replicas compare in every step anyway."""
        return _Entries(self, values)

    def wait_for_readers(self) -> None:
        """Of snapshots and heals. Call it before anything but the optimizer writes a parameter."""
        self.finish_reading()

    def warn(self, text: str, kind: tuple[object, ...] = ()) -> None:
        """Warn once for each ``kind``, since all layers of a class do the same thing."""
        if (kind or text) not in self._warned:
            self._warned.add(kind or text)
            self.warnings.append(text)

    def settle(self, *, thorough: bool = False) -> None:
        """Accept what the script has changed since the last commit."""
        hooked = self.tracker.settle()
        if thorough:
            self.tracker.reread()
        accessed, self._accessed = self._accessed, {}
        resized = any((p.shape, p.dtype) != was for p, was in accessed.items())
        if resized or self._shape_has_changed():
            self._reshape(hooked=hooked)

    def require_trainable(self) -> None:
        if problem := self._refusal or self.inventory.strays:
            raise JobError(problem)
        if names := [type(each).__name__ for each in self._lasting if any(each.state.values())]:
            raise JobError(
                f"an optimizer ({min(names)}) that the job was not given updates the model, and "
                "its state would not survive a fault; make it before the job, and pass every "
                "optimizer: Job(model, {'a': a, 'b': b}, ...)"
            )
        self._steps += 1
        if any(not model.training for model in self.evaluating):
            self.warn(
                "the model was in eval mode when the checkpoint was made, and now trains in it; "
                "if that is not meant, call model.train() at the start of each step"
            )
        self.evaluating = []

    def take(self) -> dict[Key, tuple[Value, bool]]:
        """Undo the batches' writes. Return each new value, and whether it could be undone."""
        if self._shape_has_changed():
            self._keep_modules_local()
        undone = {key: (value, True) for key, value in self.tracker.take().items()}
        return undone | self.parameter_writes.take()

    def value(self, key: Key) -> Value:
        source = self.parameter_writes if key in self.parameter_writes.by_key else self.tracker
        return source.value(key)

    def put(self, values: Mapping[Key, Value]) -> None:
        for key, value in values.items():
            if value.kind == "parameter":
                self.parameter_writes.put(key, value)
        self.tracker.put({key: v for key, v in values.items() if v.kind != "parameter"})

    def before_access(self, parameter: Tensor) -> None:
        if parameter in self.inventory.keys and not nn.parameter.is_lazy(parameter):
            self.accesses += 1
            self._accessed.setdefault(parameter, (parameter.shape, parameter.dtype))
            self.parameter_writes.before_access(parameter)

    def before_any_update(self, optimizer: Optimizer, *_: object) -> None:
        known, keys = [*self.inventory.optimizers, *self.carried.values()], self.inventory.keys
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if optimizer not in known and any(p in keys for p in parameters):
            # An optimizer that a step makes for itself has no state that outlives the step.
            first = self._first_used.setdefault(optimizer, self._steps)
            if first != self._steps or optimizer in self.inventory.earlier:
                self._lasting.add(optimizer)

    def close(self) -> None:
        self._structure.close()
        self._held.close()

    def versions(self) -> list[int]:
        return versions(self.parameters)

    def marks(self) -> list[int]:
        """Return counters that rise when a parameter or buffer is written."""
        watched = (*self.parameters, *self.statistics.live(), *self.tracker.tensors)
        return [self.accesses, *versions(watched)]

    def require_unchanged(self, parameters: list[Tensor], before: list[int]) -> None:
        """Refuse a write before the inner loop, when snapshots and heals read the parameters."""
        if before == (after := versions(parameters)):
            return
        keys = self.inventory.keys
        for parameter, was, now in zip(parameters, before, after, strict=True):
            if now != was and keys.get(parameter) not in self.rules:
                name = spell(keys[parameter]) if parameter in keys else "a parameter"
                raise JobError(
                    f"{name} was changed between the start of a step and its inner loop, when "
                    "checkpoints and healing read it; move that change after optimizer.step()"
                )

    def materialized(self) -> None:
        """Keep the shapes that a batch has given to lazy modules, and undo its other writes."""
        lazy = [self.tracker.tracked[path] for path in self.lazy]
        for tracked in lazy:
            names = list(tracked.changed_names())
            tracked.changed.update(name for name in names if tracked.read(name)[0] == "attribute")
            tracked.settle()
        self.take()
        self.follow()
        if self.lazy:
            raise JobError(
                f"the lazy module {self.lazy[0][:-1]} is still uninitialised after the step's "
                "first batch; run a forward pass that reaches it before making the job"
            )

    def record(self, *, values: bool, only: Collection[str] | None = None) -> dict[str, Any]:
        """Return what the ``state_dict`` leaves out, if anything. ``only`` picks second models."""
        if self.torn:
            raise CheckpointError(self.torn)
        self.settle(thorough=not values)
        self.inventory.reshard()
        hidden, held = self.inventory.hidden, self.inventory.second_models_to_store()
        record: dict[str, Any] = {
            "shape": self._structure.changes(),
            "held shape": self._held.changes(),
            "held": {path: each for path, each in held.items() if only is None or path in only},
            "unbuildable": self._unbuildable,
            "freezing": self.freezing.changes(),
            "optimizers": {path: each.state_dict() for path, each in hidden.items()},
        }
        if values:
            rules = dict(sorted(self.rules.items(), key=repr))
            record |= {"values": self.tracker.stored(), "rules": rules}
            carried = {name: each.state_dict() for name, each in self.carried.items()}
            record["carried"] = {name: part for name, part in carried.items() if part}
        record = {name: part for name, part in record.items() if part}
        return record and {"model": self.fingerprint, **record}

    def fit(self, record: Mapping[str, Any]) -> None:
        """Take the shape of a stored state, if it was recorded for this same architecture."""
        shape = record.get("shape", {}) if self._is_ours(record) else {}
        held = record.get("held shape", {}) if self._is_ours(record) else {}
        if (shape or held) and (problem := record.get("unbuildable")):
            raise CheckpointError(problem)
        self.inventory.reshard()
        if shape != self._structure.changes() or held != self._held.changes():
            self._held.conform(held)
            self._structure.conform(shape)
            paths = {tracked.path for tracked in self.follow()}
            self.tracker.load({k: v for k, v in record.get("values", {}).items() if k[0] in paths})

    def load(self, record: Mapping[str, Any]) -> None:
        for path, optimizer in self.inventory.hidden.items():
            if stored := record.get("optimizers", {}).get(path):
                moments.load(optimizer, stored, dict.fromkeys(map(id, self.parameters), True))
        self.follow()
        if self._is_ours(record):
            self.freezing.adopt(record.get("freezing", {}))
        replaced = self.tracker.load(record.get("values", {}))
        self.replaced = [name for name in replaced if name not in self.inventory.held]
        rules = record.get("rules", {})
        self.rules = {key: rules[key] for key in rules if key[0] in self.tracker.tracked}
        self.overridden = dict(record.get("settings", {}))
        for name, part in record.get("carried", {}).items():
            if name in self.carried:
                self.carried[name].load_state_dict(part)

    def _shape_has_changed(self) -> bool:
        return self._structure.detector.has_changed() or self._held.detector.has_changed()

    def _is_ours(self, record: Mapping[str, Any]) -> bool:
        return bool(record.get("model", self.fingerprint) == self.fingerprint)

    def follow(self) -> list[TrackedObject]:
        """Take stock again, and track all that is there now. Return the objects that are new."""
        inventory = self.inventory
        inventory.take_stock()
        self._structure.watch()
        self._held.watch()
        self.freezing.follow(self.parameters)
        modules = {p: m for p, m in inventory.modules.items() if m not in self._structure.local}
        self.statistics = Statistics(modules.values())
        self._classes = {module: type(module) for module in modules.values()}
        self.lazy = [path for path, module in modules.items() if _is_lazy(module)]
        plain = {key: p for p, key in inventory.keys.items() if type(p) is nn.Parameter}
        self.parameter_writes = ParameterWrites(plain, self.wait_for_readers)
        return self.tracker.follow({**modules, **inventory.others}, inventory.named())

    def _reshape(self, *, hooked: bool) -> None:
        """Accept a new shape, and warn if a restarted replica could not rebuild it."""
        known, classes = set(self.inventory.keys), self._classes
        new = self.follow()
        odd = [tracked for tracked in new if not _can_be_built(tracked)]
        if bare := [tracked for tracked in odd if _is_bare(tracked.holder)]:
            self._structure.local.update(part for o in bare for part in o.holder.modules())
            self.follow()
            self.warn(
                f"{listing([o.path[:-1] for o in bare], most=3)} was added during the run, and a "
                "restarted replica will lack it. If it affects training, recoveries will be "
                "refused: build it before the step loop"
            )
        added = [key for parameter, key in self.inventory.keys.items() if parameter not in known]
        sharded = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        names = [tracked.path[:-1] for tracked in odd if tracked not in bare]
        names += [
            path[:-1]
            for path, module in self.inventory.modules.items()
            if classes.get(module, type(module)) is not type(module)
            and not issubclass(classes[module], nn.modules.lazy.LazyModuleMixin)
        ]
        names += [spell(key) for key in added if sharded or hooked]
        if names or (hooked and self._structure.changes()):
            self._unbuildable = (
                f"the run has changed {listing(names, most=3) or 'the model'} in a way that a "
                "restarted replica cannot repeat; make such a change before the job, and leave its "
                "parameters frozen until they are needed"
            )
            self._refusal = self._unbuildable if added else ""
            self.warn(self._unbuildable)

    def _keep_modules_local(self) -> None:
        """Let a batch make modules for itself, but only ones without parameters and buffers."""
        for path, tracked in self.tracker.tracked.items():
            if not tracked.is_module:
                continue
            for name, part in (parameters_of(tracked.holder) | children_of(tracked.holder)).items():
                if part is None or part in self._classes or part in self.inventory.keys:
                    continue
                if isinstance(part, nn.Module) and _is_bare(part):
                    self._structure.local.update(part.modules())
                elif path not in self.inventory.sharded:
                    raise JobError(
                        f"a batch has made {path}{name}, whose parameters and buffers other "
                        "replicas lack; run one forward pass before making the optimizer"
                    )
        self._structure.watch()
        self._held.watch()


class _Entries(objects.Described):
    def __init__(self, state: TrainState, values: bool) -> None:
        super().__init__(state.inventory.entries)
        self._state, self._values = state, values
        self._record = partial(state.record, values=values)
        self._own = self[OWN] = SimpleNamespace(state_dict=self._record, load_state_dict=state.load)

    def written(self) -> Collection[int]:
        keys, rules = self._state.parameter_writes.by_key, self._state.rules
        return [id(keys[key]) for key in rules if key in keys]

    def steady(self) -> Collection[int]:
        carried = [
            each.steady() for each in self._state.carried.values() if hasattr(each, "steady")
        ]
        return list(map(id, chain(self._state.tracker.copies(), *carried)))

    def stand_ins(self) -> Mapping[int, Tensor]:
        state = self._state
        if not self._values:  # digests must sort tensors alike on every replica
            return {}
        held = [p for module in state.inventory.held.values() for p in module.parameters()]
        tensors = [*held, *state.tracker.constant_buffers()]
        copies = ((id(t), lazy_copy(t, with_aliases=True)) for t in tensors if is_storable(t))
        return {key: copy for key, copy in copies if copy is not None}

    def fit(self, own: Mapping[str, Any]) -> None:
        self._state.fit(own)
        # A second model that is not stored stays as the script made it.
        self._own.state_dict = partial(self._record, only=list(own.get("held", ())))


def _is_lazy(module: nn.Module) -> bool:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return any(nn.parameter.is_lazy(tensor) for tensor in tensors)


def _is_bare(module: nn.Module) -> bool:
    return next(module.parameters(), None) is None and next(module.buffers(), None) is None


def _can_be_built(tracked: TrackedObject) -> bool:
    foreign = any(baseline.encoder.foreign for baseline in tracked.baselines.values())
    return not foreign and not any(hooks_of(tracked.holder))
