"""How the ranks' writers agree on one checkpoint, through small files and with no collective.

Each rank offers the digests of its chunks, and rank 0 answers with whose turn each one is. Each
then publishes a part that says where its chunks went, and rank 0 merges the parts. Only rank 0
reads or lists what all have written, so requests grow with the ranks and not with their square.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import msgspec
import numpy as np

from .. import timing
from ..errors import BehindError, CheckpointError, listing
from ..state.layout import StateLayout, TensorInfo
from ..store import catalog, lineage
from ..store.catalog import DATA, FROM_FIRST, UPLOADS
from ..store.format import Chunk, Entry, File, Name, Piece, Stored, digest, seal, unseal
from ..store.storage import Storage, intended
from .files import Source


class Turns(msgspec.Struct):
    """For each rank: the digest of its offer, and a bit for each chunk that it is to write."""

    offers: list[str]
    chosen: list[bytes]


class RankPart(msgspec.Struct):
    """One rank's state. A chunk that another rank wrote is given by its digest alone."""

    layout: StateLayout
    chunks: list[list[Chunk | str]]
    files: dict[str, File]
    non_finite: list[str]


class Message(NamedTuple):
    """A file in `uploads/`. `life` tells it from what an earlier lead replica has left there."""

    name: Name
    rank: int
    life: int
    kind: str

    @property
    def path(self) -> str:
        return f"{folder_of(self.rank)}/{self.file}"

    @property
    def file(self) -> str:
        return "+".join(map(str, self))

    @classmethod
    def parse(cls, file: str) -> "Message | None":
        with contextlib.suppress(ValueError):
            text, rank, life, kind = file.split("+")
            if file == intended(file) and (name := Name.parse(text)):
                return cls(name, int(rank), int(life), kind)
        return None


def folder_of(rank: int) -> str:
    """Rank 0 has its own, so that the others poll a short listing."""
    return UPLOADS if rank else FROM_FIRST


class AlreadyStoredError(Exception):
    """This state, or a later one of its branch, has been committed."""


def is_stored(names: list[Name], name: Name) -> bool:
    return any(other[:2] == name[:2] and other >= name for other in names)


def pause_after(waited: float, ranks: int) -> float:
    shortest, longest = timing.EXCHANGE_POLL
    return shortest * ranks + min(waited / 10, longest)


@dataclasses.dataclass
class Exchange:
    """One rank's side of one save. With `final`, it never gives up because a rank is ahead."""

    storage: Storage
    pool: Executor
    name: Name
    rank: int
    size: int
    life: int
    final: bool
    progress: Callable[[], None]
    waiting: Callable[[], None]
    _part_kind = ""

    def share(self, sources: list[Source]) -> list[Source]:
        """Pick this rank's chunks. Ranks that hold the same bytes in one place take turns."""
        offer = b"".join(s.key.to_bytes(8, "little") + bytes.fromhex(s.digest) for s in sources)
        if self.rank:
            self._send("offer", offer)
            self._wait("turns", [0])
            turns = unseal(self.storage.read(self._message(0, "turns").path), Turns)
            if turns.offers[self.rank] != digest(offer):
                raise CheckpointError("rank 0 has answered an offer of another state of this step")
        else:
            self._send("next", b"")
            turns = take_turns([offer, *self._gather("offer")])
            self._send("turns", seal(turns))
        # A part left by an earlier try counts only if it came from the same offers.
        self._part_kind = "part-" + digest("".join(turns.offers).encode())[:16]
        mine = np.unpackbits(np.frombuffer(turns.chosen[self.rank], np.uint8), count=len(sources))
        return [source for source, chosen in zip(sources, mine, strict=True) if chosen]

    def collect(self, part: RankPart) -> list[RankPart]:
        """On rank 0, give every rank's part."""
        return [part, *(unseal(data, RankPart) for data in self._gather(self._part_kind))]

    def hand_in(self, part: RankPart) -> None:
        """On the other ranks, publish the part and wait for the commit."""
        self._send(self._part_kind, seal(part))
        with contextlib.suppress(AlreadyStoredError):
            self._wait(None, [0])

    def _message(self, rank: int, kind: str) -> Message:
        return Message(self.name, rank, self.life, kind)

    def _send(self, kind: str, data: bytes) -> None:
        self.storage.publish(self._message(self.rank, kind).path, data)

    def _gather(self, kind: str) -> list[bytes]:
        others = range(1, self.size)
        self._wait(kind, others)
        paths = (self._message(rank, kind).path for rank in others)
        return list(self.pool.map(self.storage.watched(self.progress).read, paths))

    def _wait(self, kind: str | None, ranks: Sequence[int]) -> None:
        """For a message from each of `ranks`, or with no `kind` for the manifest.

        A poll is one request, for what is awaited. What is unlikely is looked for ever more rarely.
        """
        started = changed = surveyed = time.monotonic()
        doubt, missing = timing.PEER_QUICK, list(ranks)
        seen: object = None
        while True:
            waited = time.monotonic() - started
            if doubts := waited > doubt:
                doubt = waited + min(waited, timing.PEER_SURVEY)
            files = self.storage.list(folder_of(ranks[0])) if kind or doubts else {}
            if kind:
                missing = [rank for rank in ranks if self._message(rank, kind).file not in files]
            if not missing:
                return
            behind = None if self.final else self._behind(files, missing)
            looks = behind or doubts or not kind
            if looks and is_stored(catalog.listed(self.storage), self.name):
                raise AlreadyStoredError
            if behind:
                raise behind
            if doubts:  # A writer that was overtaken leaves without a word.
                lineage.check_latest(self.storage, self.name, catalog.claims(self.storage))
            # A rank that is slow, and not stuck, shows in the files that it writes.
            if time.monotonic() - surveyed > timing.PEER_SURVEY:
                surveyed = time.monotonic()
                if (now := (missing, self.storage.list(f"{DATA}/{self.name}"))) != seen:
                    seen, changed = now, time.monotonic()
                    self.progress()
            if (idle := time.monotonic() - changed) > timing.PEER_PATIENCE:
                late = listing(self._absent() or missing if self.rank else missing)
                raise CheckpointError(
                    f"waited {idle:.0f} s for rank {late} to store its share; "
                    "every rank must save the same steps, to storage that all of them see"
                )
            self.waiting()
            time.sleep(pause_after(waited, self.size))

    def _ours(self, files: Iterable[str]) -> list[Message]:
        messages = filter(None, map(Message.parse, files))
        return [m for m in messages if m.name[:2] == self.name[:2] and m.life == self.life]

    def _absent(self) -> list[int]:
        """Those for whom rank 0 may be waiting."""
        files, kind = self.storage.list(UPLOADS), self._part_kind or "offer"
        return [r for r in range(1, self.size) if self._message(r, kind).file not in files]

    def _behind(self, files: Iterable[str], missing: list[int]) -> BehindError | None:
        def ahead(files: Iterable[str], ranks: set[int]) -> list[tuple[int, int]]:
            later = (m for m in self._ours(files) if m.name > self.name)
            return [(m.name.step, m.rank) for m in later if m.rank in ranks]

        if found := ahead(files, set(missing)):
            if self.rank:  # Rank 0 may only be following another.
                found += ahead(self.storage.list(UPLOADS), set(self._absent()))
            step, rank = max(found)
            text = f"rank {rank} did not store its share, and has gone on to a later step"
            return BehindError(text, step)
        return None


def take_turns(offers: list[bytes]) -> Turns:
    """Of the ranks that offer a chunk, its key picks one."""
    rows = [np.frombuffer(offer, "<u8").reshape(-1, 3) for offer in offers]
    offered = np.concatenate(rows)
    order = np.lexsort(offered.T)  # It is stable, so a chunk's holders stay in the order of ranks.
    offered = offered[order]
    is_first = np.ones(len(offered), bool)
    is_first[1:] = (offered[1:] != offered[:-1]).any(axis=1)
    firsts = np.flatnonzero(is_first)
    holders = np.diff(firsts, append=len(offered)).astype(np.uint64)
    chosen = np.zeros(len(offered), bool)
    chosen[order[firsts + (offered[firsts, 0] % holders).astype(np.intp)]] = True
    by_rank = np.split(chosen, np.cumsum([len(own) for own in rows[:-1]]))
    return Turns(list(map(digest, offers)), [np.packbits(own).tobytes() for own in by_rank])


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
