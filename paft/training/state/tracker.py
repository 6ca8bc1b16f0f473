"""Notices what a script changes in its modules, optimizers and dicts, in a batch or outside."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from paft.checkpoint.internal import listing, objects
from paft.compat import tensors
from paft.compat.modules import EXTRA, hooks_of
from paft.training.state import encoding, watches
from paft.training.state.attributes import Baseline, Key, Partly, TrackedObject, Value, spell
from paft.training.state.encoding import Encoded

Stored = tuple[str, Encoded, bool, bool]  # a Value, and whether the run has changed it
# "constant" has never changed, and "kept" not since the last commit. "silent" has changed since
# then although torch counted no write, as when a bit flips. "changed" was changed by the script.
History = Literal["constant", "kept", "silent", "changed"]


class Tracker:
    """A value that cannot be copied is *local*: it stays in its process, with a warning."""

    def __init__(self, warn: Callable[[str, tuple[object, ...]], None]) -> None:
        self._warn = warn
        self.tracked: dict[str, TrackedObject] = {}
        self._shared: dict[str, object] = {}  # what several modules hold, by its first key
        # The same for what only one holds so far, and may drop to free its memory.
        self._unshared: WeakValueDictionary[str, object] = WeakValueDictionary()
        self._parameters: list[Tensor] = []
        self._fresh: dict[Key, History] = {}  # what has changed since the last commit
        self._met: dict[nn.Module, str] | None = None  # modules that have no name yet

    def modules_held(self, holders: Mapping[str, Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """Find the other modules that these hold in their attributes, each under one path."""
        met = self._met = {}
        self.follow(holders, named)
        self._met = None
        found: dict[str, nn.Module] = {}
        counts: Counter[str] = Counter()
        for module, key in met.items():
            found[f"{key}[{counts[key]}]" if counts[key] else key] = module
            counts[key] += 1
        if found:
            self.tracked, self._shared, self._unshared = {}, {}, WeakValueDictionary()
        return found

    def follow(self, holders: Mapping[str, Any], named: Mapping[str, Any]) -> list[TrackedObject]:
        """Track these objects from now on. Return those that are new, unless all of them are."""
        known = {id(tracked.holder): tracked for tracked in self.tracked.values()}
        if not known:
            self._share(holders)
        wholes = {path: h.whole if isinstance(h, Partly) else h for path, h in holders.items()}
        self._named = ChainMap({**_FUNCTIONS, **named, **wholes}, self._shared, self._unshared)
        self._names = {id(value): name for name, value in reversed([*self._named.items()])}
        self._parameters = [value for value in named.values() if isinstance(value, Tensor)]
        vars(self).pop("_storages", None)
        self.tracked, new = {}, []
        for path, holder in holders.items():
            tracked = known.get(id(holder)) or TrackedObject(holder, path, self._name_of)
            self.tracked[path] = tracked
            tracked.path, tracked.baselines = path, {}
            tracked.settle()
            if known and id(holder) not in known:
                tracked.changed = set(tracked.held)
                new.append(tracked)
        modules = (each for each in self.tracked.values() if each.is_module)
        self._hooked = [(each.path, hooks) for each in modules for hooks in hooks_of(each.holder)]
        self._hooks = [hooks for _, hooks in self._hooked]
        self._counts = list(map(len, self._hooks))
        self._watch()
        return new

    def settle(self) -> bool:
        """Accept what the script has changed outside its batches. Return whether it added hooks."""
        changed, hooked = self._changed(), self._newly_hooked()
        if hooked:
            self._warn(
                f"a hook was added to {listing(hooked, most=3)} during the run, and a restarted "
                "replica will lack it. If it affects training, recoveries will be refused: add it "
                "before the step loop",
                ("hooks",),
            )
        for tracked, names in changed.items():
            before = {name: tracked.baseline(name) for name in names}
            tracked.settle(names)
            after = {name: tracked.baseline(name) for name in names}
            names = self._keep_local(tracked, before, after, hooked=bool(hooked), in_batch=False)
            for name in names:
                old, new = before[name], after[name]
                if not _equal(old, new):
                    tracked.note_change(name, in_place=_in_place(old, new))
                    unseen = old.live is new.live and old.versions and old.versions == new.versions
                    self._fresh[tracked.path, name] = "silent" if unseen else "changed"
        if changed:
            self._watch()
        return bool(hooked)

    def take(self) -> dict[Key, Value]:
        """Undo what batches have written, and return the values that they wrote."""
        changed, hooked = self._changed(), bool(self._newly_hooked())
        found: dict[Key, Value] = {}
        decoder = encoding.Decoder(self._named, in_place=True)
        for tracked, names in changed.items():
            before = {name: tracked.baseline(name) for name in names}
            after = {name: tracked.encode(name, *tracked.read(name), lazy=False) for name in names}
            names = self._keep_local(tracked, before, after, hooked=hooked, in_batch=True)
            # Extra state goes back first, since the module may do that through its attributes.
            for name in sorted(names, key=lambda name: name != EXTRA):
                old, new = before[name], after[name]
                if not _equal(old, new):
                    found[tracked.path, name] = Value(new.kind, new.encoded, _in_place(old, new))
                if name == EXTRA:
                    tracked.write(name, "extra", decoder.decode(old.encoded, None))
                else:
                    watches.undo_all(old.encoder.watches)
                    tracked.write(name, old.kind, old.live)
            if EXTRA in names:  # set_extra_state() may have replaced attributes with equal ones
                tracked.settle()
            tracked.watch()
        if changed:
            self._watch()
        return found

    def value(self, key: Key) -> Value:
        baseline = self.tracked[key[0]].baseline(key[1])
        return Value(baseline.kind, baseline.encoded)

    def history(self, key: Key) -> History:
        has_changed = key[1] in self.tracked[key[0]].changed
        return self._fresh.get(key, "kept" if has_changed else "constant")

    def put(self, values: Mapping[Key, Value]) -> None:
        """Write the values of a commit or of a stored state, which all replicas then hold."""
        self._fresh = {}
        for (path, name), value in sorted(values.items(), key=lambda item: item[0][1] != EXTRA):
            if (tracked := self.tracked.get(path)) and name not in tracked.local:
                live = None if name == EXTRA else tracked.read(name)[1]
                decoder = encoding.Decoder(self._named, in_place=value.in_place)
                tracked.write(name, value.kind, decoder.decode(value.encoded, live))
                tracked.note_change(name, in_place=value.in_place)
        for path in {path for path, _ in values} & self.tracked.keys():
            names = [name for at, name in values if at == path]
            self.tracked[path].settle(None if EXTRA in names else names)
        if values:
            self._watch()

    def stored(self) -> dict[Key, Stored]:
        """Return what no ``state_dict`` holds and a restarted script would not make again."""
        found: dict[Key, Stored] = {}
        for tracked, name, baseline in self._carried():
            kind = baseline.kind
            if kind != "extra" and (kind != "buffer" or objects.is_left_to_owner(baseline.live)):
                flags = name not in tracked.replaced, name in tracked.changed
                found[tracked.path, name] = kind, baseline.encoded, *flags
        return found

    def load(self, stored: Mapping[Key, Stored]) -> list[str]:
        """Return the keys that the stored run never changed, yet had other values for."""
        values, overridden = {}, []
        for key, (kind, encoded, in_place, changed) in stored.items():
            if key[0] in self.tracked:
                live = self.value(key).encoded
                if changed or encoding.outline(live) == encoding.outline(encoded):
                    values[key] = Value(kind, encoded, in_place)  # type: ignore[arg-type]
                    if not changed and not encoding.same(live, encoded):
                        overridden.append(spell(key))
        self.put(values)
        ever_changed = {key for key, (*_, changed) in stored.items() if changed}
        for path, tracked in self.tracked.items():
            tracked.changed = {name for name in tracked.changed if (path, name) in ever_changed}
        self._watch()
        return overridden

    @cached_property
    def tensors(self) -> Sequence[Tensor]:
        baselines = (b for tracked in self.tracked.values() for b in tracked.baselines.values())
        return [tensor for baseline in baselines for tensor in baseline.encoder.tensors]

    def reread(self) -> None:
        """Make the next digest read every tensor again, since a bit may have flipped in memory."""
        for _, _, baseline in self._carried():
            baseline.forget_digest()
        vars(self).pop("digest", None)

    def copies(self) -> Iterator[Tensor]:
        return (copy for _, _, baseline in self._carried() for copy in baseline.encoder.copies)

    def constant_buffers(self) -> Iterator[Any]:
        baselines = (baseline for o, name, baseline in self._carried() if name not in o.changed)
        return (b.live for b in baselines if b.kind == "buffer" and isinstance(b.encoded, Tensor))

    def digests(self) -> dict[Key, int | None]:
        """Return a digest of each value that replicas must agree on, and None for a local one."""
        local = {(path, name): None for path, o in self.tracked.items() for name in o.local}
        return {(o.path, name): baseline.digest for o, name, baseline in self._carried()} | local

    @cached_property
    def digest(self) -> int:
        baselines = [baseline for _, _, baseline in self._carried()]
        watches.read_digests(watch for each in baselines for watch in each.encoder.watches)
        return sum(baseline.digest for baseline in baselines) % 2**63

    def _carried(self) -> Iterator[tuple[TrackedObject, Any, Baseline]]:
        carriers = (
            t for t in self.tracked.values() if not t.is_dict and (t.baselines or t.changed)
        )
        return ((each, *pair) for each in carriers for pair in each.carried())

    def _changed(self) -> dict[TrackedObject, list[Any]]:
        changed: dict[TrackedObject, list[Any]] = {}
        if self._detector.has_changed():
            suspects = (each for each in self.tracked.values() if each.detector.has_changed())
            changed = {each: list(each.changed_names()) for each in suspects}
        for tracked in filter(TrackedObject.extra_differs, self._with_extra):
            changed.setdefault(tracked, []).append(EXTRA)
        return changed

    def _newly_hooked(self) -> list[str]:
        before, self._counts = self._counts, list(map(len, self._hooks))
        if before == self._counts:
            return []
        counts = zip(self._hooked, before, self._counts, strict=True)
        return list(dict.fromkeys(path[:-1] for (path, _), was, now in counts if now > was))

    def _keep_local(
        self,
        tracked: TrackedObject,
        before: Mapping[Any, Baseline],
        after: Mapping[Any, Baseline],
        *,
        hooked: bool,
        in_batch: bool,
    ) -> list[Any]:
        """Mark as local what cannot be copied, and what describes it. Return the other names."""
        foreign = {name: _new_foreign(before[name], after[name]) for name in before}
        local = {name for name, parts in foreign.items() if parts}
        if tracked.is_dict:  # the job's state holds these anyway
            if in_batch:
                tracked.settle(local)
            return [name for name in before if name not in local]
        made = any(not isinstance(p, torch.device) for parts in foreign.values() for p in parts)
        tracked.sets_up |= made and in_batch
        # A flag that says "this is set up" must not reach a process in which it is not.
        names = [name for name in before if name != "training"]
        flags = {name for name in names if after[name].live is True and not before[name].encoded}
        local |= flags if hooked or made else set()
        if tracked.sets_up and in_batch:
            local |= {name for name in names if after[name].kind == "attribute"}
        lost = [
            name
            for name in before
            if name in local - flags and not (in_batch and _is_set_up(foreign[name]))
        ]
        if lost:
            self._warn(
                f"{tracked.spell(lost)} changed during the run, and cannot be carried to other "
                "replicas or into checkpoints. If it affects training, recoveries will be refused: "
                "make handles and functions before the step loop, and change only values in it",
                ("local", type(tracked.holder), *lost),
            )
        tracked.local |= local
        tracked.changed -= local
        tracked.settle(local)
        return [name for name in before if name not in local]

    def _watch(self) -> None:
        everything = self.tracked.values()
        self._detector = watches.ChangeDetector.of_all([each.detector for each in everything])
        self._with_extra = [t for t in everything if t.is_module and EXTRA in t.baselines]
        vars(self).pop("digest", None)
        vars(self).pop("tensors", None)

    def _share(self, holders: Mapping[str, Any]) -> None:
        """Find objects that every layer may hold, such as a configuration, to watch each once."""
        seen = set(map(id, holders.values()))
        for path, holder in holders.items():
            for name, value in vars(holder).items() if isinstance(holder, nn.Module) else ():
                if type(value) in encoding.ATOMS or isinstance(value, dict | Tensor | nn.Module):
                    continue
                if hasattr(value, "__dict__") and id(value) not in seen:
                    seen.add(id(value))
                    table = self._unshared if type(value).__weakrefoffset__ else self._shared
                    table[spell((path, name))] = value

    def _name_of(self, key: str, value: object) -> Encoded:
        if isinstance(value, encoding.Like):
            modules = ((path, m) for path, m in self._named.items() if isinstance(m, nn.Module))
            alike = (path for path, module in modules if _are_alike(module, value.module))
            return next((("paft:ref", path) for path in alike), None)
        if (name := self._names.get(id(value), key)) != key and self._named.get(name) is value:
            if name in self._unshared:
                self._shared[name] = value
            return "paft:ref", name
        if isinstance(value, Tensor) and _storage(value) in self._storages:
            return encoding.OPAQUE  # a view, which follows its parameter
        if self._met is not None and isinstance(value, nn.Module) and _can_be_stored(value):
            self._met.setdefault(value, key)
            return encoding.OPAQUE
        return None

    @cached_property
    def _storages(self) -> set[int | None]:
        return set(map(_storage, self._parameters)) - {None}


_FUNCTIONS = {
    f"functional.{name}": value
    for name, value in vars(nn.functional).items()
    if callable(value) and name.islower() and not name.startswith("_")
}


def _storage(tensor: Tensor) -> int | None:
    if nn.parameter.is_lazy(tensor) or type(part := tensors.local(tensor)) is not Tensor:
        return None
    return tensors.storage_id(part) if part.layout is torch.strided else None


def _can_be_stored(module: nn.Module) -> bool:
    """Whether it can be stored as a module. If not, its tensors are stored as an attribute."""
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return not scripted and all(map(encoding.is_storable, encoding.tensors_of(module).values()))


def _are_alike(one: nn.Module, other: nn.Module) -> bool:
    def outline(module: nn.Module) -> object:
        return list(map(type, module.modules())), encoding.outline(encoding.tensors_of(module))

    return type(one) is type(other) and outline(one) == outline(other)


def _equal(old: Baseline, new: Baseline) -> bool:
    return old.kind == new.kind and encoding.same(old.encoded, new.encoded)


def _in_place(old: Baseline, new: Baseline) -> bool:
    return set(map(id, new.encoder.tensors)) <= set(map(id, old.encoder.tensors))


def _new_foreign(old: Baseline, new: Baseline) -> list[object]:
    known = set(map(id, old.encoder.foreign))
    devices = [part for part in old.encoder.foreign if isinstance(part, torch.device)]
    new_parts = (part for part in new.encoder.foreign if id(part) not in known)
    return [part for part in new_parts if not (isinstance(part, torch.device) and part in devices)]


def _is_set_up(parts: Sequence[object]) -> bool:
    """Whether every process would make these objects for itself, in its first batch."""
    handles = RemovableHandle | torch.device | torch.Stream | torch.Event
    return bool(parts) and all(callable(part) or isinstance(part, handles) for part in parts)
