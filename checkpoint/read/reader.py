"""Read a checkpoint or a snapshot into live state, or into new tensors."""

import ctypes
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from .. import cores
from ..errors import CheckpointError, DamagedError
from ..group import ReplicaRanks
from ..memory import buffers, cuda, pages, snapshots
from ..state import values
from ..state.capture import GRADIENTS
from ..state.layout import DTYPES, KEPT, Node
from ..store import catalog, chunks, finite
from ..store.chunks import Progress, Wanted
from ..store.format import (
    CHUNK_BYTES,
    IMPORTED,
    Branch,
    Entry,
    Manifest,
    Name,
    Piece,
    Stored,
    digest,
)
from ..store.lineage import Lineage
from ..store.storage import Storage
from . import imported_entries, modules, selection
from .imported_keys import Fitting
from .restoration import Restoration, Target


class Verified(NamedTuple):
    """A state that has been read and verified. Live state is untouched until `apply`."""

    branch: Branch
    meta: dict[str, Any]
    apply: Callable[[], None]
    borrowed: list[str]
    non_finite: list[str]
    inherited: Lineage | None = None  # That of the run which took it, if it is a snapshot.
    kept: Sequence[str] = ()  # What an import lacks.


def prepare(
    storage: Storage, name: Name, state: Mapping[str, object], ranks: ReplicaRanks, gradients: bool
) -> Verified:
    manifest = catalog.read_manifest(storage, name)
    wanted = [*state, GRADIENTS] if gradients else list(state)
    if imported := IMPORTED in manifest.meta:
        wanted = [entry.name for entry in manifest.entries]
    chosen = selection.select(manifest, wanted, ranks.rank, ranks.size)
    infos = {key: stored.tensor for key, stored in chosen.tensors.items()}
    entries, made, kept = chosen.entries, {}, []
    if imported:
        fitting = Fitting(entries, infos, state, partial(_read_some, storage, manifest))
        entries, infos, made, kept = fitting.entries, fitting.infos, fitting.made, fitting.kept
    try:
        restoration = Restoration(entries, infos, state, gradients=gradients)
    except CheckpointError:
        from_live = manifest.meta or any(info.parameter or info.buffer for info in infos.values())
        if from_live or (entries := modules.rekeyed(chosen.entries, state)) == chosen.entries:
            raise
        restoration = Restoration(entries, infos, state, gradients=gradients)
    plan = _Plan()
    for key, target in restoration.targets.items():
        if key in made:
            restoration.copies.append((target.tensor, made[key]))
        else:
            plan.add(chosen.tensors[key], target)
    chunks.read(storage, manifest, plan.wanted)
    restoration.copies += plan.copies
    spoiled = chunks.non_finite(storage, manifest) if ranks.rank == 0 else []
    found = Verified(manifest.branch, manifest.meta, restoration.apply, chosen.borrowed, spoiled)
    return found._replace(kept=kept)


def keys_of_entries(manifest: Manifest, state: Mapping[str, object]) -> dict[str, dict[Any, Node]]:
    """Those of an import go by the names that they have in `state`."""
    entries = {entry.name: entry.value for entry in manifest.entries}
    if IMPORTED in manifest.meta:
        infos = {stored.tensor.name: stored.tensor for stored in manifest.tensors}
        entries = imported_entries.arranged(entries, infos, state)
    return {name: values.children(node) or {} for name, node in entries.items() if node is not KEPT}


def _read_some(storage: Storage, manifest: Manifest, names: Collection[str]) -> dict[str, Any]:
    node = values.mapping_node({name: {"tensor": name} for name in names})
    some: dict[str, Any] = read_whole(storage, replace(manifest, entries=[Entry("", node)]))[0][""]
    return some


def prepare_snapshot(
    snapshot: snapshots.Snapshot, state: Mapping[str, object], gradients: bool
) -> Verified:
    """Verify a snapshot. Meanwhile it is copied into those tensors that are not live yet."""
    request, expected, memory = snapshot
    layout, roles = request.layout, request.roles
    if len(memory) < layout.addresses[-1]:
        raise DamagedError("it is cut short")

    used = memory[: layout.addresses[-1]]
    with ThreadPoolExecutor(cores.share(), "paft-verify") as pool:
        digests, verdicts = pool.map(digest, snapshots.blocks(used)), {}
        for shard, start in zip(layout.shards, layout.addresses, strict=False):
            if shard.nbytes and (name := shard.tensor.name) in roles:
                raw, dtype = used.numpy()[start : start + shard.nbytes], shard.tensor.dtype
                verdicts[name] = pool.submit(finite.is_spoiled, raw, dtype, roles[name])
        restoration = Restoration.of_layout(layout, state, gradients=gradients)
        early: cuda.Pairs = []
        for shard, view in zip(layout.shards, buffers.views(memory, layout), strict=True):
            if target := restoration.targets.get(shard.tensor.name):
                (restoration.copies if target.live else early).append((target.tensor, view))
        pages.copy_all(early)
        if list(digests) != expected:
            raise DamagedError("it does not match its checksum")
    spoiled = [name for name, verdict in verdicts.items() if verdict.result()]
    return Verified(request.branch, request.meta, restoration.apply, [], spoiled, request.lineage)


def read_whole(
    storage: Storage, manifest: Manifest, progress: Progress | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Every entry, with whole tensors on the CPU, and the buffers that are rank 0's."""
    whole = _Whole(manifest)
    by_name: dict[str, list[tuple[list[int] | None, Node]]] = {}
    for entry in manifest.entries:
        by_name.setdefault(entry.name, []).append((entry.ranks, entry.value))
    try:
        state = {name: whole.value(variants) for name, variants in by_name.items()}
    except RecursionError:
        raise DamagedError("its manifest is nested too deeply") from None
    chunks.read(storage, manifest, whole.plan.wanted, progress)
    pages.copy_all(whole.plan.copies)
    return state, whole.borrowed


class _Plan:
    """The chunks to read, and the copies that then carry them to their targets."""

    def __init__(self) -> None:
        self.wanted: list[Wanted] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def add(self, stored: Stored, target: Target) -> None:
        if not target.tensor.numel():
            return
        covered = sum(self._add_piece(stored, p, target) for p in stored.pieces if p.chunks)
        if covered != target.tensor.numel():
            raise CheckpointError(
                f"{stored.tensor.name!r} differs by rank, so it can be restored only with the "
                "sharding that it was saved with"
            )

    def _add_piece(self, stored: Stored, piece: Piece, target: Target) -> int:
        tensor = target.tensor
        starts = list(map(max, piece.offset, target.offset))
        far = map(add, piece.offset, piece.shape), map(add, target.offset, tensor.shape)
        ends = list(map(min, *far))
        if any(start >= end for start, end in zip(starts, ends, strict=True)):
            return 0
        inside = _box(starts, ends, piece.offset)
        destination = tensor[_box(starts, ends, target.offset)]
        itemsize = DTYPES[stored.tensor.dtype][0]
        direct = destination.shape == piece.shape and destination.is_contiguous()
        if direct and tensor.is_cpu and not target.live:
            pages.prefer_huge(destination)
            # After `numpy()`, every later save would take it for one that an array may write.
            raw = (ctypes.c_uint8 * destination.nbytes).from_address(destination.data_ptr())
            flat = np.frombuffer(memoryview(raw), np.uint8)
        else:
            # Pages that no wanted chunk falls on are never touched, and so cost nothing.
            flat = np.empty(stored.tensor.bytes_in(piece.shape), np.uint8)
            source = torch.from_numpy(flat).view(tensor.dtype).view(piece.shape)
            self.copies.append((destination, source[inside]))
        first = last = 0
        for part, size in zip(inside, piece.shape, strict=True):
            first, last = first * size + part.start, last * size + part.stop - 1
        for index, (chunk, size) in enumerate(stored.sizes(piece)):
            start = index * CHUNK_BYTES
            if start <= last * itemsize and first * itemsize < start + size:
                self.wanted.append(Wanted(stored.tensor, chunk, size, flat[start : start + size]))
        return destination.numel()


def _box(starts: list[int], ends: list[int], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for a, b, at in zip(starts, ends, origin, strict=True))


class _Whole:
    """Joins what the ranks saved. Where they differ, the value is a dict by rank."""

    def __init__(self, manifest: Manifest) -> None:
        self.plan = _Plan()
        self.borrowed: list[str] = []
        self._size = manifest.size
        self._stored = selection.Tensors(manifest)
        self._made: dict[object, torch.Tensor] = {}
        self._budget = pages.Budget()

    def value(self, variants: list[tuple[list[int] | None, Node]]) -> Any:
        node = variants[0][1]
        marked = any(values.untag(other)[0] == "per_rank" for _, other in variants)
        if not marked and all(other == node for _, other in variants) and self._agreed(node):
            return values.decode(node, lambda name: self._tensor(name, None))
        if all(values.untag(other)[0] == "dict" for _, other in variants):
            by_key: dict[object, list[tuple[list[int] | None, Node]]] = {}
            for ranks, other in variants:
                for key, child in (values.children(other) or {}).items():
                    by_key.setdefault(key, []).append((ranks, child))
            return {key: self.value(children) for key, children in by_key.items()}
        by_rank = {rank: other for ranks, other in variants for rank in ranks or range(self._size)}
        return {rank: self._of_rank(by_rank[rank], rank) for rank in sorted(by_rank)}

    def _agreed(self, node: Node) -> bool:
        names = values.tagged(node, "tensor", "ndarray")
        return not list(values.tagged(node, "per_rank")) and all(
            self._stored.shared(name) or self._stored.first_buffer(name) for name in names
        )

    def _of_rank(self, node: Node, rank: int) -> Any:
        self._budget.spend(256 * len(repr(node)))  # One stored value may stand for every rank's.
        return values.decode(node, lambda name: self._tensor(name, rank))

    def _tensor(self, name: str, rank: int | None) -> torch.Tensor:
        stored = self._stored.shared(name)
        key = name if stored else (name, rank)
        if key not in self._made:
            if stored is None and rank is None:
                self.borrowed.append(name)
            stored = stored or self._stored.own(name, rank or 0)
            if stored is None:
                raise DamagedError(f"the tensor {name!r} is named but not stored")
            shape, offset = stored.tensor.shape, (0,) * len(stored.tensor.shape)
            if not selection.is_whole(stored):  # This rank's shard is all that is known of it.
                shape, offset = stored.pieces[0].shape, stored.pieces[0].offset
            self._made[key] = self._budget.empty(stored.tensor.dtype, shape)
            self.plan.add(stored, Target(self._made[key], offset, live=False))
        return self._made[key]
