"""Find and load the newest whole state: in any host's memory, in storage, or in `resume_from`."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from msgspec.structs import replace

from .. import timing
from ..errors import CheckpointError, DamagedError, StorageError, listing
from ..group import ReplicaRanks
from ..memory.elsewhere import Elsewhere
from ..memory.snapshots import Snapshot, SnapshotStore
from ..read import reader
from ..read.fallback import Candidate, borrowed_text, first_whole
from ..read.reader import Verified
from ..state.capture import flatten, roles_of
from ..state.layout import Role
from ..store import catalog, finite, lineage
from ..store.format import Branch, Name
from ..store.lineage import Lineage
from ..store.storage import Storage
from .core import Notice, Notify

Fork = Callable[[Mapping[str, Collection[object]]], Mapping[str, object]]


class Restored(NamedTuple):
    step: int
    branch: Branch
    source: Literal["memory", "storage", "resume_from"]
    meta: dict[str, Any]
    kept: Sequence[str] = ()  # What an import lacks, and is as the script made it.

    @property
    def lack(self) -> str:
        return f"the import has no {listing(list(self.kept), most=4)}"


class _NothingLeftError(Exception):
    pass


@dataclasses.dataclass
class Restore:
    """One restore, which all ranks run together. Afterwards `lineage` is what it saw."""

    state: Mapping[str, object]
    ranks: ReplicaRanks
    storage: Storage | None
    warn: Notify  # Is told of damaged states that were passed over, and of borrowed buffers.
    notify: Notify  # Is told of weights that are not finite.
    gradients: bool
    snapshots: SnapshotStore = dataclasses.field(default_factory=lambda: SnapshotStore(None))
    resume_from: Callable[[], Storage] | None = None
    rollback: bool = False  # The job's first start made the folder, so it must be there.
    step: int | None = None
    allows: Callable[[Name], bool] = lambda _: True  # Of the run's own states.
    # What to load from `resume_from`, given the entries there and their keys.
    for_new_run: Fork | None = None
    elsewhere: Elsewhere | None = None  # This rank's snapshots on other hosts.

    def __post_init__(self) -> None:
        self._held: list[list[Name]] = []  # By rank.
        self._serial = 0
        self._stored: list[Name] = []
        self._locks, self._forked = contextlib.ExitStack(), False
        self._unsure = False  # which of the state's tensors are weights
        self.lineage = Lineage()

    @property
    def serial(self) -> int:
        """The highest that was seen in memory or in storage."""
        return max(self.lineage.serial, self._serial)

    def run(self) -> Restored | None:
        if not (first := self._candidates()):
            self._tell_of_fresh_start([name for held in self._held for name in held])
            return None
        with self._locks:
            try:
                name, found, passed = first_whole(first, self._candidates_again)
            except _NothingLeftError:
                self._tell_of_fresh_start([name for name, _, _ in first])
                return None
            for step, text in passed:
                self.warn(Notice("damaged", step, text))
            if found.borrowed:
                self.warn(Notice("skipped", name.step, borrowed_text(found.borrowed)))
            if found.non_finite and (self.step is not None or self._unsure):
                text = finite.describe(name.step, found.non_finite)
                self.notify(Notice("damaged", name.step, text))
            if found.inherited is not None:
                self.ranks.together(partial(self._inherit, name, found.branch, found.inherited))
            self.ranks.together(found.apply)
        source: Any = "memory" if found.inherited else "resume_from" if self._forked else "storage"
        return Restored(name.step, found.branch, source, found.meta, found.kept)

    def steps(self) -> list[int]:
        """Those of the states that `run` could choose from. It loads nothing."""
        return sorted({name.step for name, _, _ in self._candidates(needs_storage=True)})

    def _tell_of_fresh_start(self, seen: list[Name]) -> None:
        if steps := [name.step for name in seen if self.allows(name)]:
            text = "no snapshot is complete on all ranks and none is stored; starting anew"
            self.warn(Notice("damaged", max(steps), text))

    def _candidates_again(self) -> list[Candidate[Verified]]:
        had_stored = bool(self._stored) or self._forked
        if found := self._candidates():
            return found
        if had_stored:
            self._vanished()
        raise _NothingLeftError  # A host has been lost with its copies.

    def _read_snapshot(self, name: Name) -> Verified:
        """This rank's own, or else a copy from another host."""
        own, failure = self.snapshots.files, DamagedError("it is no longer there")
        copies = self.elsewhere.copies(name) if self.elsewhere else []
        for get in [partial(own.open, name), *copies] if own else copies:
            try:
                snapshot = Snapshot.map(*get(self._locks))
                return reader.prepare_snapshot(snapshot, self.state, self.gradients)
            except DamagedError as error:
                failure = error
        raise failure

    def _in_memory(self) -> set[Name]:
        copies = self.elsewhere.names() if self.elsewhere else ()
        self._held = self.ranks.gather([*self.snapshots.lasting().values(), *copies], list[Name])
        self._serial = max([self._serial, *(name.serial for held in self._held for name in held)])
        return set(filter(self.allows, self._held[0])).intersection(*self._held)

    def _candidates(self, *, needs_storage: bool = False) -> list[Candidate[Verified]]:
        ranks, state, gradients = self.ranks, self.state, self.gradients

        def each(names: Iterable[Name], storage: Storage | None) -> list[Candidate[Verified]]:
            def read(name: Name) -> Verified:
                if storage is None:
                    return self._read_snapshot(name)
                wanted = state
                if self.for_new_run and storage is not self.storage:
                    manifest = catalog.read_manifest(storage, name)
                    wanted = self.for_new_run(reader.keys_of_entries(manifest, state))
                return reader.prepare(storage, name, wanted, ranks, gradients)

            def read_sound(name: Name) -> Verified:
                found = ranks.together(partial(read, name))
                if self.step is None and (spoiled := self._spoiled(found)):
                    raise DamagedError(f"its weights are not finite ({listing(spoiled, most=3)})")
                return found

            place = str(storage or "host memory")
            return [(name, place, partial(read_sound, name)) for name in names]

        in_memory = self._in_memory()
        found = each(in_memory, None)
        if (storage := self.storage) is not None:
            self._survey(storage, None if needs_storage else max(in_memory, default=None))
            if (stored := list(filter(self.allows, self._stored))) or self.step is not None:
                found += each(catalog.candidates(storage, stored, self.step), storage)
        self._forked = not found
        if not found and self.resume_from is not None:
            other = ranks.together(self.resume_from)
            names = ranks.from_first(partial(catalog.names, other), list[Name])
            found = each(catalog.candidates(other, names, None), other)
        # The sort is stable, so a snapshot comes before the checkpoint of the same state.
        return sorted(found, key=lambda candidate: candidate[0], reverse=True)

    def _spoiled(self, found: Verified) -> list[str]:
        """The trained weights that are not finite on any rank, but for the script's own masks.

        Plain tensors may be anything, so a state with no module or optimizer is never passed over.
        """
        ranks = self.ranks
        if not (names := set[str]().union(*ranks.gather(found.non_finite, list[str]))):
            return []
        meant = []
        with contextlib.suppress(CheckpointError):  # A lazy module has no values yet.
            live = flatten(self.state)
            roles = roles_of(self.state, live)
            self._unsure = not roles
            meant = list(names) if self._unsure else []
            for shard, tensor in zip(live.layout.shards, live.tensors, strict=True):
                if (name := shard.tensor.name) in names:
                    is_mask = tensor.isinf().any() and not tensor.isnan().any()
                    if is_mask or roles.get(name) != Role.TRAINED:
                        meant.append(name)
        return sorted(names.difference(*ranks.gather(meant, list[str])))

    def _survey(self, storage: Storage, snapshot: Name | None) -> None:
        """Look at the directory. A snapshot can do without it."""

        def look() -> tuple[list[Name], Lineage]:
            if snapshot is not None:
                return storage.within(timing.LISTING_PATIENCE, lineage.survey)
            if self.rollback and not storage.is_object_store and not storage.has(""):
                self._vanished()
            names, seen = lineage.survey(storage)
            return self._vanished() if self._stored and not names else (names, seen)

        try:
            self._stored, self.lineage = self.ranks.from_first(look, tuple[list[Name], Lineage])
        except CheckpointError as error:
            if snapshot is None:
                raise
            self._stored, self.lineage = [], Lineage()
            self.warn(Notice("failed", snapshot.step, f"{error}; using host memory alone"))

    def _inherit(self, snapshot: Name, branch: Branch, inherited: Lineage) -> None:
        """Take over what the snapshot's run knew, and fail if other runs have written since."""
        if self.storage is not None:
            earlier = [name for name in self._stored if name.serial <= snapshot.serial]
            lineage.check_names(self.storage, branch, inherited, earlier)
        seen = inherited if self.lineage.runs is None else self.lineage
        runs = seen.runs
        if runs is not None:
            ours = map(lineage.run_of, filter(None, [branch.name, branch.parent]))
            runs = runs.union(inherited.runs or (), ours)
        self.lineage = replace(seen, runs=runs, stored=seen.stored or inherited.stored)

    def _vanished(self) -> NoReturn:
        raise StorageError(f"{self.storage} has vanished; check that it is still mounted")
