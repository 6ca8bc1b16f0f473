"""What a checkpoint directory holds: its checkpoints, their manifests and the branch claims."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

from ..errors import CheckpointError, DamagedError, StorageError, listing
from .format import MAX_MANIFEST_BYTES, File, Manifest, Name, parse_manifest
from .storage import Storage

MANIFESTS, DATA, BRANCHES, UPLOADS = "manifests", "data", "branches", "uploads"
FROM_FIRST = f"{UPLOADS}/rank-0"

_LISTED_AT_ONCE = 1000  # files, by one request to an object store
_CLAIM = re.compile(r"(\d{1,9})-([\w-]{1,64})", re.ASCII)
Claim = tuple[int, str]  # The serial and name of a branch.


def listed(storage: Storage, folder: str = MANIFESTS) -> list[Name]:
    """What one listing shows, oldest first. It proves nothing absent."""
    return sorted(filter(None, map(Name.parse, storage.list(folder))))


def names(storage: Storage) -> list[Name]:
    """The complete checkpoints, oldest first. One listing that is stale or empty hides none."""
    return look(storage)[0]


def look(storage: Storage) -> tuple[list[Name], list[Name]]:
    """The complete checkpoints, and those that have a folder of data."""
    found = set(listed(storage))
    folders = listed(storage, DATA)
    found.update(listed(storage))
    later = [name for name in folders if not found or name > max(found)]
    found.update(name for name in later if storage.has(f"{MANIFESTS}/{name}"))
    return sorted(found), folders


def listed_afresh(storage: Storage) -> list[Name]:
    """The complete checkpoints, with the proof that there are no others. It needs to write."""
    # Named like an abandoned upload, so that pruning removes one that a kill leaves.
    found = storage.list_afresh(MANIFESTS, str(Name(0, "probe", 0)))
    return sorted(filter(None, map(Name.parse, found)))


def find(storage: Storage, step: int | None = None) -> Name:
    """The newest checkpoint, or the newest of a step."""
    return candidates(storage, names(storage), step)[0]


def candidates(storage: Storage, stored: list[Name], step: int | None) -> list[Name]:
    """The checkpoints to try, in order. A step that was asked for has no substitute."""
    if not stored:
        raise CheckpointError(f"there is no checkpoint in {storage}")
    newest_first = sorted(stored, reverse=True)
    if step is None:
        return newest_first
    if found := [name for name in newest_first if name.step == step]:
        return found[:1]
    steps = listing(sorted({name.step for name in stored}, reverse=True))
    raise CheckpointError(f"{storage} has no checkpoint of step {step!r}; it has {steps}")


def read_manifest(storage: Storage, name: Name) -> Manifest:
    path = f"{MANIFESTS}/{name}"
    if (size := storage.size(path)) > MAX_MANIFEST_BYTES:
        raise DamagedError(f"its manifest is over the limit of {MAX_MANIFEST_BYTES >> 30} GiB")
    if len(data := storage.read(path)) < size:
        raise StorageError(f"{storage} gave only part of {path}")
    manifest = parse_manifest(data)
    if manifest.name != name:
        raise DamagedError("its manifest is that of another checkpoint")
    return manifest


def data_path(file_id: str, file: File) -> str:
    return f"{DATA}/{file.checkpoint}/{file_id}"


def absent(storage: Storage, files: Iterable[tuple[str, File]]) -> list[str]:
    """The ids of those files that one listing lacks, or shows with another size."""
    folders: dict[str, dict[str, int]] = {}
    missing = []
    for file_id, file in files:
        if file.checkpoint not in folders:
            folders[file.checkpoint] = storage.list(f"{DATA}/{file.checkpoint}")
        if folders[file.checkpoint].get(file_id) != file.size:
            missing.append(file_id)
    return missing


def absent_of_rank(
    storage: Storage, files: Mapping[str, File], ranks: int, pool: Executor
) -> list[str]:
    """As `absent`, at a cost that does not grow with the files of the other ranks."""
    if ranks <= (_LISTED_AT_ONCE if storage.is_object_store else 1):
        return absent(storage, files.items())
    sizes = pool.map(storage.find, map(data_path, files, files.values()))
    return [i for (i, file), size in zip(files.items(), sizes, strict=True) if size != file.size]


def check_files(storage: Storage, files: Mapping[str, File]) -> None:
    for file_id in absent(storage, files.items()):
        path = data_path(file_id, files[file_id])
        if storage.size(path) != files[file_id].size:
            raise DamagedError(f"{path} has the wrong size")


def claims(storage: Storage) -> list[Claim]:
    """The branches that have begun to write here, earliest first."""
    return sorted(filter(None, map(parse_claim, storage.list(BRANCHES))))


def parse_claim(file: str) -> Claim | None:
    match = _CLAIM.fullmatch(file)
    return (int(match[1]), match[2]) if match else None
