"""Choose what a rank writes: refer to unchanged chunks, and code the changed against their base."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from ..store import catalog
from ..store.format import Chunk, File, Name
from .files import DataFiles, Source, Uploaded
from .stripes import Pair, Publisher

# A file is kept for its unchanged chunks only while they make up this much of it.
LEAST_LIVE_SHARE = 0.25


class Deltas:
    """Remembers, for one branch, the last version of each chunk that was stored in full."""

    def __init__(self, data: DataFiles, ranks: int) -> None:
        self._data = data
        self._absent = partial(catalog.absent_of_rank, data.storage, ranks=ranks, pool=data.pool)
        self._bases: dict[int, Chunk] = {}
        self._files: dict[str, File] = {}
        self._delta_sizes: list[int] = []
        self._paying = True
        self._uncommitted: tuple[Name, Uploaded] | None = None

    def write(
        self, name: Name, sources: list[Source], helpers: list[Pair], progress: Callable[[], None]
    ) -> Uploaded:
        """Store what is new. Call `adopt` once the checkpoint is committed."""
        if (written := self._written_before(name, sources)) is not None:
            return written
        self._uncommitted = None
        unchanged, moved, changed = self._sort(sources)
        self._data.expect(sources)
        publisher = Publisher(self._data, name, helpers, self._bases, self._absent, progress)
        # What has stopped changing gets files of its own, which stay wholly in use.
        written = publisher.write([changed, moved])
        written.chunks.update(unchanged)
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
        keep_changed = self._data.compress and self._paying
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
