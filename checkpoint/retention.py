"""Which checkpoints to keep, and how to remove the rest so that a kill at any point is safe."""

from typing import NamedTuple

import msgspec

from . import catalog
from .catalog import BRANCHES, DATA, MANIFESTS, UPLOADS
from .errors import CheckpointError, DamagedError
from .format import Name
from .storage import Storage, intended


class Retention(msgspec.Struct, frozen=True):
    """Keep the newest `keep` (all, if None), and each step that is a multiple of `keep_every`."""

    keep: int | None = None
    keep_every: int | None = None

    def __post_init__(self) -> None:
        for option, value in (("keep", self.keep), ("keep_every", self.keep_every)):
            if value is not None and (type(value) is not int or value < 1):
                raise CheckpointError(f"{option} must be a positive integer or None; got {value!r}")

    def kept(self, names: list[Name]) -> set[Name]:
        history: list[Name] = []
        left_behind: list[Name] = []
        for name in sorted(names, reverse=True):
            # A step that a later branch went back before is worth less than that branch's past.
            (history if not history or name.step < history[-1].step else left_behind).append(name)
        kept = set((history + left_behind)[: self.keep])
        if self.keep_every:
            kept.update(
                {n.step: n for n in sorted(names) if n.step % self.keep_every == 0}.values()
            )
        return kept


class Pruned(NamedTuple):
    checkpoints: list[Name]
    data_bytes: int


def prune(
    storage: Storage,
    retention: Retention,
    *,
    dry_run: bool = False,
    idle: bool = False,
    needs: dict[Name, frozenset[str]] | None = None,
) -> Pruned:
    """Remove what `retention` lets go, and the remains of abandoned uploads.

    It is safe beside a live run, as it spares uploads newer than the newest checkpoint. `idle`
    promises that nothing is writing, and removes those too. `needs` remembers manifests that
    earlier calls have read.
    """
    listed = storage.list(MANIFESTS)
    names = sorted(filter(None, map(Name.parse, listed)))
    kept = retention.kept(names)

    def settled(name: Name | None) -> bool:
        return name is not None and (idle or (bool(names) and name <= names[-1]))

    folders = [name for name in map(Name.parse, storage.list(DATA)) if settled(name)]
    folders = [name for name in folders if name not in kept]
    needed = _needed(storage, kept, {} if needs is None else needs) if folders else set()
    files = {
        f"{DATA}/{folder}/{file_id}": size
        for folder in folders
        for file_id, size in storage.list(f"{DATA}/{folder}").items()
        if file_id not in needed
    }
    pruned = Pruned([name for name in names if name not in kept], sum(files.values()))
    if dry_run:
        return pruned

    # Manifests go first, so that no checkpoint is ever listed without its data.
    for name in pruned.checkpoints:
        storage.remove(f"{MANIFESTS}/{name}")
    if pruned.checkpoints:
        storage.sync(MANIFESTS)
    for path in files:
        storage.remove(path)
    for folder in folders:
        storage.remove_empty(f"{DATA}/{folder}")

    for file in listed:
        if file != intended(file) and settled(Name.parse(intended(file))):
            storage.remove(f"{MANIFESTS}/{file}")
    for file in storage.list(UPLOADS):
        if settled(Name.parse(file.partition("+")[0])):
            storage.remove(f"{UPLOADS}/{file}")
    for file in storage.list(BRANCHES):
        claim = catalog.parse_claim(intended(file))
        if names and claim and claim < names[-1][:2]:
            storage.remove(f"{BRANCHES}/{file}")
    return pruned


def _needed(storage: Storage, kept: set[Name], needs: dict[Name, frozenset[str]]) -> set[str]:
    for name in needs.keys() - kept:
        del needs[name]
    for name in kept - needs.keys():
        try:
            needs[name] = frozenset(catalog.read_manifest(storage, name).files)
        except DamagedError:
            needs[name] = frozenset()  # Nothing can be read by it again.
    return set().union(*needs.values())
