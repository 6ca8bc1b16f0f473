"""How a rank's writer shares its chunks with the same rank of other replicas, through small files.

The publisher orders a stripe from each helper, and names each chunk's digest and base. A helper
writes those that it holds too, and answers with a record. Whatever does not come in time, or is
not what was ordered, the publisher writes itself. So a helper can only save time: the checkpoint
is the publisher's state, and needs no earlier file but those of the publisher's last save.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from .. import timing
from ..errors import DamagedError
from ..store import catalog
from ..store.format import Chunk, File, Name, digest, seal, unseal
from ..store.storage import Storage
from .exchange import Message, is_stored, pause_after
from .files import DataFiles, Kinds, Source, Uploaded

_Order = list[list[tuple[int, str, Chunk | None]]]  # By kind: keys, digests and bases.
_GOLDEN = 0x9E3779B97F4A7C15  # Its multiples spread any run of keys evenly.


class Pair(NamedTuple):
    """One rank of two replicas, which are given by their lives."""

    rank: int
    publisher: int
    helper: int

    def order(self, name: Name) -> str:
        return Message(name, self.rank, self.publisher, f"order-{self.helper}").path

    def record(self, name: Name) -> str:
        return Message(name, self.rank, self.publisher, f"record-{self.helper}").path


def stripe_of(key: int, count: int) -> int:
    """A chunk stays with its writer from save to save, as that has the copy of its base."""
    return (key * _GOLDEN & (1 << 64) - 1) * count >> 64


@dataclasses.dataclass
class Publisher:
    """One rank's side of one save. `absent` gives those files that storage does not show."""

    files: DataFiles
    name: Name
    pairs: list[Pair]
    bases: Mapping[int, Chunk]
    absent: Callable[[Mapping[str, File]], list[str]]
    progress: Callable[[], None]

    def write(self, kinds: Kinds) -> Uploaded:
        stripes: list[Kinds] = [[[] for _ in kinds] for _ in range(len(self.pairs) + 1)]
        for at, kind in enumerate(kinds):
            for source in kind:
                stripes[stripe_of(source.key, len(stripes))][at].append(source)
        own, *others = stripes
        ordered = {p: stripe for p, stripe in zip(self.pairs, others, strict=True) if any(stripe)}
        list(self.files.pool.map(self._order, ordered, ordered.values()))
        started = time.monotonic()
        ours = self.files.write(self.name, own, self.bases)
        # A helper that is at work takes about as long, and after that it is as quick to do without.
        least, most = timing.HELPER_PATIENCE
        patience = min(max(time.monotonic() - started, least), most)
        theirs = Uploaded({}, {})
        try:
            for pair, record in self._records(list(ordered), patience):
                theirs.add(taken := self._take(record, ordered[pair]))
                rest = [[s for s in kind if s.key not in taken.chunks] for kind in ordered[pair]]
                ours.add(self.files.write(self.name, rest, self.bases))
        except BaseException:
            self.files.discard(self.name, ours.files)
            raise
        ours.add(theirs)
        return ours

    def _order(self, pair: Pair, stripe: Kinds) -> None:
        order = [[(s.key, s.digest, self.bases.get(s.key)) for s in kind] for kind in stripe]
        self.files.storage.publish(pair.order(self.name), seal(order))

    def _records(self, pairs: list[Pair], patience: float) -> Iterator[tuple[Pair, Uploaded]]:
        """Each as it comes. Then an empty one for each that has not, whose order is withdrawn."""
        storage, started = self.files.storage, time.monotonic()
        while pairs:
            pair = next((pair for pair in pairs if storage.has(pair.record(self.name))), None)
            if pair is None and (waited := time.monotonic() - started) < patience:
                self.progress()  # The wait is bounded.
                time.sleep(pause_after(waited, len(pairs)))
                continue
            record = Uploaded({}, {})
            if pair is None:
                storage.discard([(pair := pairs[0]).order(self.name)])
            else:
                with contextlib.suppress(DamagedError):
                    record = unseal(storage.read(pair.record(self.name)), Uploaded)
            pairs.remove(pair)
            yield pair, record

    def _take(self, record: Uploaded, stripe: Kinds) -> Uploaded:
        """A record may answer the order of an earlier try, which had other bases."""
        there = record.files.keys() - self.absent(record.files)
        chunks = {
            source.key: chunk
            for kind in stripe
            for source in kind
            if (chunk := record.chunks.get(source.key))
            and chunk.digest == source.digest
            and chunk.data.file in there
            and chunk.base in (None, (base := self.bases.get(source.key)) and base.data)
        }
        return Uploaded(chunks, {c.data.file: record.files[c.data.file] for c in chunks.values()})


def wanted(storage: Storage, pair: Pair, names: list[Name]) -> tuple[str, int]:
    """For a helper that holds these states, oldest first: what has happened, and at which step."""
    stored = [name for name in catalog.listed(storage) if is_stored([name], names[0])]
    if stored:
        return "stored", stored[-1].step
    for name in reversed(names):
        if storage.has(pair.order(name)):
            return "answered" if storage.has(pair.record(name)) else "ordered", name.step
    return "", 0


def answer(files: DataFiles, pair: Pair, name: Name, sources: list[Source]) -> None:
    """Write the stripe that was ordered. `sources` need no digests: only the stripe is read."""

    def alike(key: int, text: str) -> list[Source]:
        source = held.get(key)
        return [source._replace(digest=text)] if source and digest(source.raw) == text else []

    storage, held = files.storage, {source.key: source for source in sources}
    try:
        order = unseal(storage.read(pair.order(name)), _Order)
    except DamagedError:  # It has been withdrawn.
        return
    kinds = [[source for key, text, _ in kind for source in alike(key, text)] for kind in order]
    files.expect(sources)
    written = files.write(name, kinds, {k: base for kind in order for k, _, base in kind if base})
    ordered = False
    try:
        ordered = storage.has(pair.order(name))
    finally:
        if not ordered:
            files.discard(name, written.files)
    if ordered:
        storage.publish(pair.record(name), seal(written))
