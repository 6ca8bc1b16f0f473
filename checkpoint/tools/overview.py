"""What the commands print about checkpoints. The fields are those of their JSON. Needs no torch."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from ..errors import DamagedError
from ..store import catalog
from ..store.format import Manifest, Name
from ..store.storage import Storage


class Listed(msgspec.Struct):
    step: int
    branch: str
    name: str
    damage: str | None = None  # If there is any, the fields below may be missing.
    created: datetime | None = None
    ranks: int | None = None
    raw_bytes: int | None = None
    stored_bytes: int | None = None  # What it added to storage.
    needs: list[int] = []  # The steps of the other checkpoints whose data it uses.
    non_finite: list[str] | None = None  # The weights that are not finite, if its writer looked.


class Tensor(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    shards: int
    raw_bytes: int
    stored_bytes: int


class Shown(Listed, kw_only=True):
    format: int
    parent_branch: str | None
    parent_step: int
    meta: dict[str, Any]
    entries: list[str]
    tensors: list[Tensor]


def listed(storage: Storage, name: Name) -> Listed:
    """Reads the manifest and looks for the data files, but does not read those."""
    try:
        return _listed(storage, catalog.read_manifest(storage, name))
    except DamagedError as error:
        return Listed(name.step, name.branch, str(name), damage=str(error))


def shown(storage: Storage, name: Name) -> Shown:
    try:
        manifest = catalog.read_manifest(storage, name)
    except DamagedError as error:
        raise DamagedError(f"the checkpoint of step {name.step} is damaged: {error}") from None
    own = {key for key, file in manifest.files.items() if file.checkpoint == str(name)}
    tensors = [
        Tensor(
            stored.tensor.name,
            stored.tensor.dtype,
            stored.tensor.shape,
            len(stored.pieces),
            sum(stored.tensor.bytes_in(p.shape) for p in stored.pieces),
            sum(c.data.length for p in stored.pieces for c in p.chunks if c.data.file in own),
        )
        for stored in manifest.tensors
    ]
    return Shown(
        **msgspec.structs.asdict(_listed(storage, manifest)),
        format=manifest.format,
        parent_branch=manifest.branch.parent,
        parent_step=manifest.branch.parent_step,
        meta=manifest.meta,
        entries=list(dict.fromkeys(entry.name for entry in manifest.entries)),
        tensors=tensors,
    )


def _listed(storage: Storage, manifest: Manifest) -> Listed:
    own, files = str(manifest.name), manifest.files.values()
    bases = filter(None, map(Name.parse, {file.checkpoint for file in files} - {own}))
    row = Listed(
        manifest.step,
        manifest.branch.name,
        own,
        ranks=manifest.size,
        raw_bytes=sum(t.tensor.bytes_in(p.shape) for t in manifest.tensors for p in t.pieces),
        stored_bytes=sum(file.size for file in files if file.checkpoint == own),
        needs=[base.step for base in sorted(bases)],
        non_finite=manifest.non_finite,
    )
    if 0 <= manifest.created < 2**37:  # A manifest may hold any number.
        row.created = datetime.fromtimestamp(int(manifest.created), UTC)
    try:
        catalog.check_files(storage, manifest.files)
    except DamagedError as error:
        row.damage = str(error)
    return row
