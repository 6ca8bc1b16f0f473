"""Data that can only be read in order: shards whose positions are part of each commit."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
from torch import Tensor

from paft.checkpoint.internal import ReplicaRanks
from paft.protocol.history import Cursor
from paft.protocol.plans import TrainPlan
from paft.timing import LONG_WAIT
from paft.training.arguments import whole
from paft.training.data import coordinates, parcels, seeding
from paft.training.data.generators import Generators
from paft.training.data.search import Path
from paft.training.data.seed import Seed
from paft.training.data.shard import UNCOUNTED, Position, Shard, ShardReader
from paft.training.data.source import Allow, Data, DataSource

_LEAST_SKIPPED = 8  # batches that are read past, rather than opening the shard anew
_VERIFIED = 4  # shards, by each replica
_LEAST_LANES = 16  # shards that are mixed at one time, if there are many
_MOST_OPEN = 256  # a stored run may have a lane for each of thousands of shards
_STEPS_AHEAD = 2  # as a trainer loads the next step's batches before this one commits
_MOST_SENT = 64 << 20  # bytes of a step's batches, which every replica would get
_Parcels = dict[int, tuple[bytes, Position]]  # by microbatch, each with the position after it
_POSITIONS = msgspec.msgpack.Decoder(dict[int, Position])
_NOTE = msgspec.msgpack.Decoder(tuple[dict[int, Position], _Parcels])


class Stream(Data):
    """An endless run of ready microbatches, taken from the shards in turn.

    Args:
        open_shard: Called as ``open_shard(index, shards)``. It returns a new iterable of
            microbatches, for one epoch of that shard: a ``DataLoader`` over an iterable dataset,
            or anything with ``state_dict`` and ``load_state_dict``.
        shards: How many there are. This belongs to the data, and not to the replicas.
        microbatches: How many a step takes, over the whole job.
    """

    _where: coordinates.Coordinates | None = None  # if the model's mesh does not say

    def __init__(
        self, open_shard: Callable[[int, int], Iterable[Any]], *, shards: int, microbatches: int
    ) -> None:
        if not callable(open_shard):
            raise TypeError(
                f"open_shard must be a function of (index, shards) that makes a new loader, not a "
                f"{type(open_shard).__name__}"
            )
        self._open_shard, self._shards = open_shard, whole("shards", shards)
        self._microbatches = whole("microbatches", microbatches)

    def _open(
        self, seed: int | None, parameters: Sequence[Tensor], rank: int, size: int
    ) -> DataSource:
        where = self._where or coordinates.of_model(parameters, rank, size)
        if self._microbatches % where.data_ranks:
            raise ValueError(
                f"microbatches={self._microbatches} is not a multiple of the replica's "
                f"{where.data_ranks} ranks, each of which takes one at a time"
            )
        return _Shards(self, seed, where, ReplicaRanks(rank, size))


def microbatches_per_step(stream: Stream) -> int:
    return stream._microbatches


class _Shards(DataSource):
    """Each shard has a turn, in which a batch is taken from its lane."""

    def __init__(
        self, stream: Stream, seed: int | None, where: coordinates.Coordinates, ranks: ReplicaRanks
    ) -> None:
        count, microbatches = stream._shards, stream._microbatches
        with seeding.preserved():
            seeding.seed_host(0)
            loader = stream._open_shard(0, count)
        held = Generators(loader)
        own = Seed(seed, held=held.own, keeps_order=True)  # or stored positions would not restore
        super().__init__(microbatches // where.data_ranks, own, where)
        self._first, self._ranks = Shard(stream._open_shard, 0, count, own), ranks
        self._held = [] if getattr(loader, "num_workers", 0) else list(held.found.values())
        self.unit, self.order = where.data_ranks, {"shards": count}
        self._reach = max(_LEAST_SKIPPED, microbatches)
        lanes = -(-_LEAST_LANES // microbatches) * microbatches  # so each keeps its replica
        self._lanes = self._lanes_at_start = count if count <= 2 * lanes else lanes
        self._stride = self.unit  # batches in a microbatch; 1 if each rank has a stream of its own
        self._committed: dict[int, Position] = {}
        self._readers: dict[int, ShardReader] = {}
        self._reached: dict[int, dict[int, Position]] = {}  # by lane and count, since the commit
        self._parcels: _Parcels = {}
        self._unsent: _Parcels = {}
        self._sends, self._uneven = True, False

    @cached_property
    def _loose(self) -> frozenset[Path]:
        with seeding.kept(self._held):  # its loaders may share some with the script
            return self._lane(0, frozenset()).find_loose() if self._held else frozenset()

    def begin(self, steps: range, allow: Allow) -> None:
        self._first = replace(self._first, allow=allow)

    def load(self, microbatch: int, ahead: Iterator[int]) -> Any:
        count, lane = self._place(microbatch)
        if parcel := self._parcels.get(microbatch):
            self._reached.setdefault(lane, {})[count + 1] = parcel[1]
            return parcels.unpack(parcel[0])
        committed, reader = self._committed.get(lane, Position()), self._readers.pop(lane, None)
        if reader is None or reader.position.count > count:
            del reader  # first, as two loaders may not be able to share their files
            reader = ShardReader(self._lane(lane), committed)
        is_far = count - reader.position.count > 4 * self._reach
        with self._first.allow(LONG_WAIT) if is_far else nullcontext():
            while reader.position.count < count:
                reader.take()
                if reader.position.count == committed.count:
                    reader.expect(committed)
        batch = reader.take()
        self._reached.setdefault(lane, {})[count + 1] = reader.position
        if len(self._readers) < max(_MOST_OPEN, self._lanes_at_start):
            self._readers[lane] = reader
        return batch

    def deals_to_ranks(self) -> bool:
        return self._stride > 1

    def note(self, plan: TrainPlan) -> bytes:
        """Of each lane, the last position from which nothing that is still to do was read."""
        cursor = plan.state.start.after(plan.count, plan.missing)
        batches = self.microbatches * self._stride
        if self._sends and plan.size > 1 and (self._lanes % batches or self._first.count % batches):
            with seeding.preserved():
                self._read_for_all(cursor.fresh, plan)
        pending, newest = cursor.microbatch(0) * self._stride, {}
        for lane, reached in self._reached.items():
            used = self._taken(lane, pending)
            if counts := [count for count in reached if count <= used]:
                newest[lane] = reached[max(counts)]
        return msgspec.msgpack.encode((newest, self._unsent))

    def commit(self, cursor: Cursor, notes: Sequence[bytes]) -> None:
        for positions, sent in map(_NOTE.decode, notes):
            self._parcels |= sent
            for lane, position in positions.items():
                if position.count > (before := self._committed.get(lane, Position())).count:
                    self._committed[lane] = position
                    self._forget_before(lane, position.count)
                    if position.epoch > before.epoch:
                        self._compare_lengths(lane)
        pending, self._unsent = cursor.microbatch(0), {}
        self._parcels = {at: parcel for at, parcel in self._parcels.items() if at >= pending}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"lanes": self._lanes, "split": self._stride != self.unit}
        return {"shards": msgspec.msgpack.encode(dict(sorted(self._committed.items()))), **state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._committed = _POSITIONS.decode(state["shards"]) if "shards" in state else {}
        self._lanes = state.get("lanes", self._first.count)
        self._stride = 1 if state.get("split") else self.unit
        if state.get("resized"):
            for lane, position in self._committed.items():
                first = UNCOUNTED if position.state else position.first
                self._committed[lane] = msgspec.structs.replace(position, digest="", first=first)

    def start_at(self, step: int) -> Cursor:
        self.load_state_dict({"lanes": self._lanes_at_start})
        if self.unit > 1 and self._is_split():
            self._stride = 1
        return super().start_at(step)

    def verify(self, member: int, members: int) -> None:
        ranks, rank = self._stride, self.coordinates.data_rank % self._stride
        for lane in range(member * ranks + rank, self._lanes, members * ranks)[:_VERIFIED]:
            position = self._committed.get(lane, Position())
            self._lane(lane).verify(position, strict=not position.count)

    def close(self) -> None:
        self._readers, self._reached, self._parcels, self._unsent = {}, {}, {}, {}

    def _lane(self, index: int, loose: frozenset[Path] | None = None) -> Shard:
        lanes = self._lanes if self._lanes < self._first.count else 0
        loose = self._loose if loose is None else loose
        return replace(self._first, index=index, lanes=lanes, loose=loose)

    def _place(self, microbatch: int) -> tuple[int, int]:
        """Of this rank's batch: how many come before it in its lane, and that lane."""
        batch = microbatch * self._stride + self.coordinates.data_rank % self._stride
        lane = batch % self._first.count % self._lanes
        return self._taken(lane, batch), lane

    def _taken(self, lane: int, batches: int) -> int:
        """From that lane, among so many of the whole stream's."""
        rounds, rest = divmod(batches, shards := self._first.count)
        return rounds * len(range(lane, shards, self._lanes)) + len(range(lane, rest, self._lanes))

    def _is_split(self) -> bool:
        """Whether the loaders share each shard among the ranks themselves, as Mosaic's do."""

        def first_batch(lane: int) -> str:
            return ShardReader(self._lane(lane), Position()).position.digest

        def by_data_rank(value: str) -> set[str]:
            heard = self._ranks.gather((self.coordinates.data_rank, value), tuple[int, str])
            return set(dict(reversed(heard)).values())

        if len(by_data_rank(own := first_batch(0))) == 1:
            return False
        # Or else the script has taken a shard's index to stand for the rank that reads it.
        return self._lanes == 1 or "" not in by_data_rank("" if first_batch(1) == own else own)

    def _read_for_all(self, first: int, plan: TrainPlan) -> None:
        """Lanes that would move from one replica to the next are each read by one, for all."""
        spacing = math.gcd(self._stride, self._lanes, self._first.count)  # of this rank's lanes
        for microbatch in range(first, first + _STEPS_AHEAD * self.microbatches):
            count, lane = self._place(microbatch)
            if lane // spacing % plan.size == plan.index and microbatch not in self._parcels:
                data = parcels.pack(self.load(microbatch, iter(())))
                if data is None or len(data) * self.microbatches > _MOST_SENT:
                    self._sends = False
                    return
                parcel = data, self._reached[lane][count + 1]
                self._parcels[microbatch] = self._unsent[microbatch] = parcel

    def _compare_lengths(self, ended: int) -> None:
        """Equal turns may be meant, as for a mix of sources, or come from one short file."""
        if self._uneven or self._lanes < self._first.count:
            return
        epochs = {lane: position.epoch for lane, position in self._committed.items()}
        longest = min(epochs, key=epochs.__getitem__)
        if epochs[ended] > 2 * (epochs[longest] + 1):
            self._uneven = True
            warnings.warn(
                f"shard {ended} of the stream has been read {epochs[ended]} times, and shard "
                f"{longest} is in its pass {epochs[longest] + 1}, as all have equal turns. Unless "
                "that mix is meant, give the shards similar lengths",
                stacklevel=1,
            )

    def _forget_before(self, lane: int, count: int) -> None:
        reached = self._reached.pop(lane, {})
        if later := {at: position for at, position in reached.items() if at > count}:
            self._reached[lane] = later
        if (reader := self._readers.get(lane)) and count - reader.position.count > self._reach:
            del self._readers[lane]
