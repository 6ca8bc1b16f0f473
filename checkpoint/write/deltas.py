"""Write a rank's chunks: refer to the unchanged, and code the changed against their base."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, as_completed, wait
from functools import partial
from typing import NamedTuple

from ..store import catalog
from ..store.chunks import batches
from ..store.codec import SMALLEST_CODED, Bytes, Codec
from ..store.format import DELTA, RAW, Chunk, Extent, File, Name
from ..store.storage import Storage
from .bases import BaseCopies

FILE_BYTES = 32 << 20
# A file is kept for its unchanged chunks only while they make up this much of it.
LEAST_LIVE_SHARE = 0.25


class Source(NamedTuple):
    """A chunk in the staging buffer. `key` identifies its place in the state across saves."""

    key: int
    digest: str
    raw: Bytes
    width: int


class Uploaded(NamedTuple):
    chunks: dict[int, Chunk]
    files: dict[str, File]


class Deltas:
    """Remembers, for one branch, the last version of each chunk that was stored in full."""

    def __init__(self, storage: Storage, pool: Executor, compress: bool, ranks: int) -> None:
        self._storage = storage
        self._pool = pool
        self._compress = compress
        self._absent = partial(catalog.absent_of_rank, storage, ranks=ranks, pool=pool)
        self._codec = Codec()
        self._bases: dict[int, Chunk] = {}
        self._copies = BaseCopies()
        self._files: dict[str, File] = {}
        self._delta_sizes: list[int] = []
        self._paying = True
        self._uncommitted: tuple[Name, Uploaded] | None = None

    def write(self, name: Name, sources: list[Source], progress: Callable[[], None]) -> Uploaded:
        """Store what is new. Call `adopt` once the checkpoint is committed."""
        if (written := self._written_before(name, sources)) is not None:
            return written
        self._uncommitted = None
        unchanged, moved, changed = self._sort(sources)
        if self._compress:
            coded = (source for source in sources if len(source.raw) >= SMALLEST_CODED)
            self._copies.make_room({source.key: len(source.raw) for source in coded})
        written = Uploaded(unchanged, {})
        # What has stopped changing gets files of its own, which stay wholly in use.
        sized = [[(source, len(source.raw)) for source in kind] for kind in (changed, moved)]
        files = {secrets.token_hex(6): run for kind in sized for run in batches(kind, FILE_BYTES)}
        tasks: list[Future[tuple[str, File, dict[int, Chunk]]]] = []
        try:
            for file_id, batch in files.items():
                tasks.append(self._pool.submit(self._write_file, name, file_id, batch))
            for task in as_completed(tasks):
                file_id, file, chunks = task.result()
                written.files[file_id] = file
                written.chunks.update(chunks)
                progress()
        except BaseException:
            # The buffer is handed back next, so nothing may still be reading it.
            wait([task for task in tasks if not task.cancel()])
            # On a full disk, these would take the room that the next try needs.
            self._storage.discard(f"{catalog.DATA}/{name}/{file_id}" for file_id in files)
            raise
        for chunk in written.chunks.values():
            for extent in chunk.extents():
                if extent.file not in written.files:
                    written.files[extent.file] = self._files[extent.file]
        self._uncommitted = name, written
        return written

    def adopt(self, written: Uploaded) -> None:
        self._uncommitted = None
        deltas = [chunk for chunk in written.chunks.values() if chunk.base is not None]
        self._bases = {
            key: chunk if chunk.base is None else self._bases[key]
            for key, chunk in written.chunks.items()
        }
        self._files = written.files
        # The cost per save is least if a base is taken once a delta exceeds the mean so far.
        size = sum(chunk.data.length for chunk in deltas)
        base = sum(chunk.extents()[-1].length for chunk in deltas)
        self._delta_sizes = [*self._delta_sizes, size] if deltas else []
        self._paying = size * (len(self._delta_sizes) + 1) <= base + sum(self._delta_sizes)

    def close(self) -> None:
        self._copies.close()

    def _written_before(self, name: Name, sources: list[Source]) -> Uploaded | None:
        """The files of a try that failed after writing them. A manifest may yet name them."""
        if self._uncommitted is None or self._uncommitted[0] != name:
            return None
        written = self._uncommitted[1]
        digests = {key: chunk.digest for key, chunk in written.chunks.items()}
        if digests != {source.key: source.digest for source in sources}:
            return None
        return None if self._absent(written.files) else written

    def _sort(self, sources: list[Source]) -> tuple[dict[int, Chunk], list[Source], list[Source]]:
        """Forget the bases that will not serve, and say which chunks need writing."""
        held = {chunk.data.file for chunk in self._bases.values()}
        gone = set(self._absent({file: self._files[file] for file in held}))
        keep_changed = self._compress and self._paying
        bases = {
            source.key: base
            for source in sources
            if (base := self._bases.get(source.key))
            and base.data.file not in gone
            and (keep_changed or base.digest == source.digest)
        }
        live: Counter[str] = Counter()
        for base in bases.values():
            live[base.data.file] += base.data.length
        unchanged = {}
        moved: list[Source] = []
        changed: list[Source] = []
        for source in sources:
            base = bases.get(source.key)
            same = base is not None and base.digest == source.digest
            if base and live[base.data.file] < LEAST_LIVE_SHARE * self._files[base.data.file].size:
                del bases[source.key]
                (moved if same else changed).append(source)
            elif base and same:
                unchanged[source.key] = base
            else:
                changed.append(source)
        self._bases = bases
        return unchanged, moved, changed

    def _write_file(
        self, name: Name, file_id: str, batch: list[Source]
    ) -> tuple[str, File, dict[int, Chunk]]:
        chunks: dict[int, Chunk] = {}
        size = 0

        def blocks() -> Iterator[memoryview]:
            nonlocal size
            for source in batch:
                codec, data = self._encode(source)
                base = self._bases[source.key].data if codec == DELTA else None
                extent = Extent(file_id, size, len(data), codec)
                chunks[source.key] = Chunk(source.digest, extent, base)
                size += len(data)
                yield data

        self._storage.write(f"{catalog.DATA}/{name}/{file_id}", blocks())
        return file_id, File(str(name), size), chunks

    def _encode(self, source: Source) -> tuple[int, memoryview]:
        key, raw = source.key, source.raw
        if not self._compress:
            return RAW, raw.data
        base = self._bases.get(key)
        copy = None if base is None else self._copies.get(key, len(raw), base.digest)
        chosen, data = self._codec.encode(raw, source.width, copy)
        if chosen != DELTA:
            self._copies.put(key, raw)
        return chosen, data
