"""Code chunks, each against its base if there is a copy of that, and write them to data files."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, as_completed, wait
from typing import NamedTuple

from ..store import catalog
from ..store.chunks import batches
from ..store.codec import SMALLEST_CODED, Bytes, Codec
from ..store.format import DELTA, RAW, Chunk, Extent, File, Name
from ..store.storage import Storage
from .bases import BaseCopies

# A file is coded whole before it goes to remote storage, so a short save is cut into more of them.
SMALL_FILE_BYTES, FILE_BYTES, FEWEST_FILES = 4 << 20, 32 << 20, 8


class Source(NamedTuple):
    """A chunk in the staging buffer. `key` identifies its place in the state across saves."""

    key: int
    digest: str
    raw: Bytes
    width: int


Kinds = list[list[Source]]
"""Chunks to write. Those of two kinds never share a file."""


class Uploaded(NamedTuple):
    chunks: dict[int, Chunk]
    files: dict[str, File]

    def add(self, more: "Uploaded") -> None:
        self.chunks.update(more.chunks)
        self.files.update(more.files)


class DataFiles:
    def __init__(
        self, storage: Storage, pool: Executor, progress: Callable[[], None], *, compress: bool
    ) -> None:
        self.storage, self.pool, self.compress = storage, pool, compress
        self._progress = progress
        self._codec = Codec()
        self._copies = BaseCopies()

    def expect(self, sources: list[Source]) -> None:
        """These are the chunks that may be written, from now on."""
        if self.compress:
            coded = (source for source in sources if len(source.raw) >= SMALLEST_CODED)
            self._copies.make_room({source.key: len(source.raw) for source in coded})

    def write(self, name: Name, kinds: Kinds, bases: Mapping[int, Chunk]) -> Uploaded:
        sized = [[(source, len(source.raw)) for source in kind] for kind in kinds]
        total = sum(size for kind in sized for _, size in kind)
        full = min(max(total // FEWEST_FILES, SMALL_FILE_BYTES), FILE_BYTES)
        files = {secrets.token_hex(6): run for kind in sized for run in batches(kind, full)}
        written = Uploaded({}, {})
        tasks: list[Future[Uploaded]] = []
        try:
            for file_id, batch in files.items():
                tasks.append(self.pool.submit(self._write_file, name, file_id, batch, bases))
            for task in as_completed(tasks):
                written.add(task.result())
                self._progress()
        except BaseException:
            # The buffer is handed back next, so nothing may still be reading it.
            wait([task for task in tasks if not task.cancel()])
            self.discard(name, files)
            raise
        return written

    def discard(self, name: Name, file_ids: Iterable[str]) -> None:
        """Files that nobody was told of. On a full disk they would take the next try's room."""
        self.storage.discard(f"{catalog.DATA}/{name}/{file_id}" for file_id in file_ids)

    def close(self) -> None:
        self._copies.close()

    def _write_file(
        self, name: Name, file_id: str, batch: list[Source], bases: Mapping[int, Chunk]
    ) -> Uploaded:
        chunks: dict[int, Chunk] = {}
        size = 0

        def blocks() -> Iterator[memoryview]:
            nonlocal size
            for source in batch:
                codec, data = self._encode(source, bases.get(source.key))
                base = bases[source.key].data if codec == DELTA else None
                extent = Extent(file_id, size, len(data), codec)
                chunks[source.key] = Chunk(source.digest, extent, base)
                size += len(data)
                yield data

        self.storage.write(f"{catalog.DATA}/{name}/{file_id}", blocks())
        return Uploaded(chunks, {file_id: File(str(name), size)})

    def _encode(self, source: Source, base: Chunk | None) -> tuple[int, memoryview]:
        key, raw = source.key, source.raw
        if not self.compress:
            return RAW, raw.data
        copy = None if base is None else self._copies.get(key, len(raw), base.digest)
        chosen, data = self._codec.encode(raw, source.width, copy)
        if chosen != DELTA:
            self._copies.put(key, raw)
        return chosen, data
