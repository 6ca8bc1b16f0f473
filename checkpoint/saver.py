"""One rank's share of writing checkpoints, from a staging buffer to the commit. Needs no torch."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import xxhash

from . import catalog, exchange, retention
from .codec import Bytes
from .deltas import Deltas, Source, Written
from .errors import CheckpointError
from .format import CHUNK_BYTES, FORMAT, MAX_MANIFEST_BYTES, Branch, Manifest, Name, digest, seal
from .layout import DTYPES, Layout
from .retention import Retention
from .storage import Storage

THREADS = 4


class Settings(msgspec.Struct, frozen=True):
    rank: int
    size: int
    compress: bool
    retention: Retention


class Save(msgspec.Struct, frozen=True, tag=True):
    branch: Branch
    step: int
    meta: dict[str, Any]
    layout: Layout
    final: bool = False


class Saver:
    def __init__(self, storage: Storage, settings: Settings, progress: Callable[[], None]) -> None:
        self._storage = storage
        self._settings = settings
        self._progress = progress
        self._pool = ThreadPoolExecutor(THREADS, "paft-encode")
        self._deltas: dict[Branch, Deltas] = {}
        self._needs: dict[Name, frozenset[str]] = {}

    def save(self, request: Save, buffer: Bytes) -> int:
        """Return once the checkpoint is durable for all ranks, with the bytes this one wrote."""
        name = Name.of(request.branch, request.step)
        catalog.claim(self._storage, request.branch)
        if not exchange.is_stored(self._storage, name):
            with contextlib.suppress(exchange.AlreadyStoredError):
                written = self._save(request, name, buffer)
                return sum(f.size for f in written.files.values() if f.checkpoint == str(name))
        return 0

    def prune(self) -> None:
        if self._settings.rank == 0:
            retention.prune(self._storage, self._settings.retention, needs=self._needs)

    def announce(self, name: Name) -> None:
        exchange.announce(self._storage, name, self._settings.rank)

    def close(self) -> None:
        self._pool.shutdown()

    def _save(self, request: Save, name: Name, buffer: Bytes) -> Written:
        rank, size = self._settings.rank, self._settings.size
        if request.branch not in self._deltas:
            self._deltas = {
                request.branch: Deltas(self._storage, self._pool, self._settings.compress)
            }
        deltas = self._deltas[request.branch]
        by_shard = self._sources(request.layout, buffer)
        sources = [source for shard in by_shard for source in shard]
        peers = exchange.Exchange(self._storage, name, rank, size, request.final, self._progress)
        written = deltas.write(name, sources if size == 1 else peers.share(sources), self._progress)
        chunks = [[written.chunks.get(s.key, s.digest) for s in shard] for shard in by_shard]
        part = exchange.Part(request.layout, chunks, written.files)
        if rank == 0:
            self._commit(request, [part] if size == 1 else peers.collect(part))
        else:
            peers.hand_in(part)
        deltas.adopt(written)
        return written

    def _sources(self, layout: Layout, buffer: Bytes) -> list[list[Source]]:
        pieces = [
            [
                buffer[start : min(start + CHUNK_BYTES, address + shard.nbytes)]
                for start in range(address, address + shard.nbytes, CHUNK_BYTES)
            ]
            for shard, address in zip(layout.shards, layout.addresses(), strict=False)
        ]
        raws = [raw for piece in pieces for raw in piece]
        run = len(raws) // THREADS + 1
        runs = [raws[start : start + run] for start in range(0, len(raws), run)]
        digests = (d for ds in self._pool.map(lambda r: list(map(digest, r)), runs) for d in ds)
        sources = []
        for shard, piece in zip(layout.shards, pieces, strict=True):
            # Consecutive keys make the ranks that hold a tensor take its chunks in turn.
            first = xxhash.xxh3_64_intdigest(msgspec.json.encode(shard)) >> 1
            width = DTYPES[shard.tensor.dtype][1]
            sources.append(
                [Source(first + at, next(digests), raw, width) for at, raw in enumerate(piece)]
            )
        return sources

    def _commit(self, request: Save, parts: list[exchange.Part]) -> None:
        files, entries, tensors = exchange.merge(parts)
        manifest = Manifest(
            format=FORMAT,
            step=request.step,
            branch=request.branch,
            size=len(parts),
            created=time.time(),
            meta=request.meta,
            files=files,
            entries=entries,
            tensors=tensors,
        )
        data = seal(manifest)
        if len(data) > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"the manifest would take {len(data):,} bytes, and the limit is "
                f"{MAX_MANIFEST_BYTES:,}; keep large values in tensors, not in lists or bytes"
            )
        catalog.check_claim(self._storage, manifest.name)
        if exchange.is_stored(self._storage, manifest.name):
            raise exchange.AlreadyStoredError  # Later checkpoints may lean on that one's files.
        catalog.check_files(self._storage, manifest)
        self._storage.publish(f"{catalog.MANIFESTS}/{manifest.name}", data)
        self._needs[manifest.name] = frozenset(files)
