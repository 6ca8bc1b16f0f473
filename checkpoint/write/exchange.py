"""How the ranks' writers agree on one checkpoint, through small files and with no collective.

Each rank offers the digests of its chunks. From all the offers, each works out which chunks are
its to write, and then publishes a part that says where they went. Rank 0 merges the parts.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable

import msgspec
import numpy as np

from .. import timing
from ..errors import BehindError, CheckpointError, listing
from ..state.layout import StateLayout, TensorInfo
from ..store import catalog, lineage
from ..store.catalog import DATA, UPLOADS
from ..store.format import Chunk, Entry, File, Name, Piece, Stored, digest, seal, unseal
from ..store.storage import Storage, intended
from .deltas import Source

_OFFER = np.dtype([("key", "<u8"), ("high", "<u8"), ("low", "<u8")])


class RankPart(msgspec.Struct):
    """One rank's state. A chunk that another rank wrote is given by its digest alone."""

    layout: StateLayout
    chunks: list[list[Chunk | str]]
    files: dict[str, File]
    non_finite: list[str]


class AlreadyStoredError(Exception):
    """This state, or a later one of its branch, has been committed."""


def is_stored(names: list[Name], name: Name) -> bool:
    return any(other[:2] == name[:2] and other >= name for other in names)


@dataclasses.dataclass
class Exchange:
    """One rank's side of one save. With `final`, it never gives up because a rank is ahead."""

    storage: Storage
    name: Name
    rank: int
    size: int
    final: bool
    progress: Callable[[], None]
    waiting: Callable[[], None]
    _part_kind = ""

    def share(self, sources: list[Source]) -> list[Source]:
        """Pick this rank's chunks. Ranks that hold the same bytes in one place take turns."""
        offer = b"".join(s.key.to_bytes(8, "little") + bytes.fromhex(s.digest) for s in sources)
        offers = self._gather("offer", offer)
        # A part left by an earlier leader counts only if it came from the same offers.
        self._part_kind = "part-" + digest("".join(map(digest, offers)).encode())[:16]
        ours = np.frombuffer(offer, _OFFER)
        holds = np.stack([np.isin(ours, np.frombuffer(theirs, _OFFER)) for theirs in offers])
        turn = ours["key"] % holds.sum(axis=0).astype(np.uint64)
        mine = turn == holds[: self.rank].sum(axis=0).astype(np.uint64)
        return [source for source, chosen in zip(sources, mine, strict=True) if chosen]

    def collect(self, part: RankPart) -> list[RankPart]:
        """On rank 0, give every rank's part."""
        return [unseal(data, RankPart) for data in self._gather(self._part_kind, seal(part))]

    def hand_in(self, part: RankPart) -> None:
        """On the other ranks, publish the part and wait for the commit."""
        self.storage.publish(self._path(self.rank, self._part_kind), seal(part))
        with contextlib.suppress(AlreadyStoredError):
            self._wait("commit", [0])  # No such file is ever written: the manifest ends the wait.

    def _path(self, rank: int, kind: str) -> str:
        return f"{UPLOADS}/{self.name}+{rank}+{kind}"

    def _gather(self, kind: str, ours: bytes) -> list[bytes]:
        self.storage.publish(self._path(self.rank, kind), ours)
        self._wait(kind, list(range(self.size)))
        return [
            ours if rank == self.rank else self.storage.read(self._path(rank, kind))
            for rank in range(self.size)
        ]

    def _wait(self, kind: str, ranks: list[int]) -> None:
        started = changed = time.monotonic()
        seen: object = None
        while True:
            files = self.storage.list(UPLOADS)
            missing = [rank for rank in ranks if f"{self.name}+{rank}+{kind}" not in files]
            if not missing:
                return
            if is_stored(catalog.listed(self.storage), self.name):
                raise AlreadyStoredError
            if not self.final:
                self._check_ahead(files, missing)
            waited = time.monotonic() - started
            if waited > timing.PEER_QUICK:
                # A writer that was overtaken leaves without a word.
                lineage.check_latest(self.storage, self.name, catalog.claims(self.storage))
                # A rank that is slow, and not stuck, shows in the files that it writes.
                if (now := (missing, self.storage.list(f"{DATA}/{self.name}"))) != seen:
                    seen, changed = now, time.monotonic()
                    self.progress()
            if (idle := time.monotonic() - changed) > timing.PEER_PATIENCE:
                raise CheckpointError(
                    f"waited {idle:.0f} s for rank {listing(missing)} to store its share; "
                    "every rank must save the same steps, to storage that all of them see"
                )
            self.waiting()
            shortest, longest = timing.EXCHANGE_POLL
            time.sleep(min(shortest * self.size + waited / 10, longest))

    def _check_ahead(self, files: dict[str, int], missing: list[int]) -> None:
        ranks = set(map(str, missing))
        ahead = [
            (name.step, int(rank))
            for text, rank, _ in (
                f.split("+") for f in files if f.count("+") == 2 and f == intended(f)
            )
            if rank in ranks and (name := Name.parse(text)) and name[:2] == self.name[:2]
        ]
        step, rank = max(ahead, default=(-1, 0))
        if step > self.name.step:
            text = f"rank {rank} did not store its share, and has gone on to a later step"
            raise BehindError(text, step)


def merge(parts: list[RankPart]) -> tuple[dict[str, File], list[Entry], list[Stored]]:
    """Join the parts, keeping one copy of whatever several ranks hold alike."""
    written = {
        (shard, index, chunk.digest): chunk
        for part in parts
        for shard, chunks in zip(part.layout.shards, part.chunks, strict=True)
        for index, chunk in enumerate(chunks)
        if isinstance(chunk, Chunk)
    }
    entries: dict[tuple[str, bytes], tuple[Entry, list[int]]] = {}
    tensors: dict[TensorInfo, dict[object, tuple[Piece, list[int]]]] = {}
    for rank, part in enumerate(parts):
        for name, value in part.layout.entries.items():
            identity = (name, msgspec.json.encode(value))
            entries.setdefault(identity, (Entry(name, value), []))[1].append(rank)
        for shard, chunks in zip(part.layout.shards, part.chunks, strict=True):
            digests = tuple(chunk if isinstance(chunk, str) else chunk.digest for chunk in chunks)
            pieces = tensors.setdefault(shard.tensor, {})
            if (shard, digests) not in pieces:
                found = [written[shard, index, text] for index, text in enumerate(digests)]
                pieces[shard, digests] = (Piece(shard.offset, shard.shape, found), [])
            pieces[shard, digests][1].append(rank)
    records: list[tuple[Entry | Piece, list[int]]] = [*entries.values()]
    records += [held for pieces in tensors.values() for held in pieces.values()]
    for record, ranks in records:
        record.ranks = ranks if len(ranks) < len(parts) else None
    return (
        {file_id: file for part in parts for file_id, file in part.files.items()},
        [entry for entry, _ in entries.values()],
        [Stored(info, [piece for piece, _ in pieces.values()]) for info, pieces in tensors.items()],
    )
