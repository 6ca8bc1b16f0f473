"""Find and load the newest state of a job: in host memory, in storage, or in `resume_from`."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from msgspec.structs import replace

from .errors import CheckpointError, StorageError
from .group import ReplicaRanks
from .memory.snapshots import SnapshotStore
from .read import reader
from .read.fallback import Candidate, borrowed_text, first_whole
from .store import catalog, finite, lineage
from .store.format import Branch, Name
from .store.lineage import Lineage
from .store.storage import Storage
from .uploads import Notice

LISTING_SECONDS = 10.0

Source = Literal["memory", "storage", "resume_from"]


class Restored(NamedTuple):
    step: int
    branch: Branch
    source: Source
    meta: dict[str, Any]


class _Read(NamedTuple):
    ready: reader.Ready
    source: Source
    lineage: Lineage | None = None  # That of the run which took a snapshot.


class Recovery:
    """One restore, which all ranks run together. Afterwards `lineage` is what it saw."""

    def __init__(
        self,
        storage: Storage | None,
        resume_from: Callable[[], Storage] | None,
        shelf: SnapshotStore,
        group: ReplicaRanks,
        gradients: bool,
        notify: Callable[[Notice], None],
    ) -> None:
        self._storage = storage
        self._resume_from = resume_from
        self._shelf = shelf
        self._group = group
        self._gradients = gradients
        self._notify = notify
        self._held = group.gather(list(shelf.snapshots().values()), list[Name])
        self._stored: list[Name] = []
        self.lineage = Lineage()

    @property
    def serial(self) -> int:
        """The highest that was seen in memory or in storage."""
        return max([self.lineage.serial, *(name.serial for held in self._held for name in held)])

    def restore(self, state: Mapping[str, object], rollback: bool) -> Restored | None:
        with contextlib.ExitStack() as locks:
            find = partial(self._candidates, state, locks, rollback)
            if not (first := find()):
                if steps := [name.step for held in self._held for name in held]:
                    text = "no snapshot is complete on all ranks and none is stored; starting anew"
                    self._notify(Notice("damaged", max(steps), text))
                return None
            lists = iter([first])
            name, (ready, source, inherited) = first_whole(
                lambda: next(lists, None) or find() or self._vanished(),
                lambda step, text: self._notify(Notice("damaged", step, text)),
            )
            if inherited is not None:
                self._group.together(partial(self._inherit, name, ready.branch, inherited))
            self._group.together(ready.apply)
        if ready.borrowed:
            self._notify(Notice("skipped", name.step, borrowed_text(ready.borrowed)))
        if ready.non_finite:
            self._notify(Notice("damaged", name.step, finite.describe(name.step, ready.non_finite)))
        return Restored(name.step, ready.branch, source, ready.meta)

    def _candidates(
        self, state: Mapping[str, object], locks: contextlib.ExitStack, rollback: bool
    ) -> list[Candidate[_Read]]:
        group = self._group

        def from_memory(name: Name) -> _Read:
            ready, inherited = self._shelf.prepare(name, state, self._gradients, locks)
            return _Read(ready, "memory", inherited)

        def from_storage(storage: Storage, source: Source, name: Name) -> _Read:
            arguments = (storage, name, state, group.rank, group.size, self._gradients)
            return _Read(reader.prepare(*arguments), source)

        def each(names: Any, place: object, read: Callable[[Name], _Read]) -> list[Any]:
            return [(n, str(place), partial(group.together, partial(read, n))) for n in names]

        in_memory = set(self._held[0]).intersection(*self._held)
        found = each(in_memory, "host memory", from_memory)
        if (storage := self._storage) is not None:
            self._survey(storage, max(in_memory, default=None), rollback)
            found += each(self._stored, storage, partial(from_storage, storage, "storage"))
        if not found and self._resume_from is not None:
            other = group.together(self._resume_from)
            names = group.from_first(partial(catalog.names, other), list[Name])
            names = catalog.candidates(other, names, None)
            found = each(names, other, partial(from_storage, other, "resume_from"))
        # The sort is stable, so a snapshot comes before the checkpoint of the same state.
        return sorted(found, key=lambda candidate: candidate[0], reverse=True)

    def _survey(self, storage: Storage, snapshot: Name | None, rollback: bool) -> None:
        """Look at the directory. A snapshot can do without it."""
        had_some = bool(self._stored)

        def look() -> tuple[list[Name], Lineage]:
            if snapshot is not None:
                return storage.within(LISTING_SECONDS, lineage.survey)
            # The job's first start made the folder.
            if rollback and not storage.is_object_store and not storage.has(""):
                self._vanished()
            names, seen = lineage.survey(storage)
            return self._vanished() if had_some and not names else (names, seen)

        try:
            self._stored, self.lineage = self._group.from_first(look, tuple[list[Name], Lineage])
        except CheckpointError as error:
            if snapshot is None:
                raise
            self._stored, self.lineage = [], Lineage()
            self._notify(Notice("failed", snapshot.step, f"{error}; using host memory alone"))

    def _inherit(self, snapshot: Name, branch: Branch, inherited: Lineage) -> None:
        """A rollback must not make known the checkpoints that appeared under the run."""
        if self._storage is not None:
            earlier = [name for name in self._stored if name.serial <= snapshot.serial]
            lineage.check_names(self._storage, branch, inherited, earlier)
        seen = inherited if self.lineage.runs is None else self.lineage
        runs = seen.runs
        if runs is not None:
            ours = map(lineage.run_of, filter(None, [branch.name, branch.parent]))
            runs = runs.union(inherited.runs or (), ours)
        self.lineage = replace(seen, runs=runs, stored=seen.stored or inherited.stored)

    def _vanished(self) -> NoReturn:
        raise StorageError(f"{self._storage} has vanished; check that it is still mounted")
