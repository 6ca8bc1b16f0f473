"""Reads one lane of a stream from any position, and checks that it goes on as it did before.

A lane is one shard, epoch after epoch. If there are more shards than lanes, each epoch of a lane
goes through every ``lanes``-th shard, from the start of each to its end. Lanes take turns whatever
their shards' lengths, so each epoch moves them on by one shard, or short ones would be read more.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch.utils.data import IterableDataset

from paft.checkpoint.internal import image
from paft.compat.datasets import iter_restored, prepare_stream
from paft.timing import LONG_WAIT
from paft.training import fingerprints
from paft.training.data import seeding
from paft.training.data.generators import fingerprint, is_unseeded, reseed
from paft.training.data.iterables import Resumable, as_shard
from paft.training.data.samplers import SAMPLERS, layers
from paft.training.data.search import Path, Search
from paft.training.data.seed import Seed
from paft.training.data.shuffled import Shuffled, set_shard
from paft.training.data.source import Allow
from paft.training.errors import JobError

_END = object()
_BEFORE, _AFTER = 2, 3  # batches that a shard's trial reads around the state that it restores
_WRAPPED = ("dataset", "root", "source", "iterable")  # as by torchdata's nodes
UNCOUNTED = -1  # as ``first``: the size of a batch has changed since that loader began

# How a later epoch begins: with a new loader, or, if that would repeat the first, with another
# pass over one that has the last epoch's state, or over the one that has read all the epochs.
Turn = Literal["", "new", "restored", "same"]


class Position(msgspec.Struct, frozen=True, array_like=True):
    count: int = 0  # batches before it, in all epochs
    epoch: int = 0
    state: bytes = b""  # none for a new loader
    digest: str = ""  # of the batch that comes next
    first: int = 0  # the count at which the last new loader began
    turn: Turn = ""  # found out when the first epoch ends
    ended: bool = False  # the state is from the end of the epoch before
    visit: int = 0  # shards that the lane has left behind


@dataclasses.dataclass(frozen=True)
class Shard:
    make: Callable[[int, int], Any]
    index: int
    count: int
    seed: Seed
    allow: Allow = lambda _: nullcontext()
    loose: frozenset[Path] = frozenset()  # generators that its state leaves out
    lanes: int = 0  # if the lane that begins with this shard moves on to others

    def __str__(self) -> str:
        return f"shard {self.index} of the stream"

    def visited(self, visit: int) -> tuple["Shard", int]:
        """The shard that its lane then reads, and in which epoch."""
        shards = range(self.index, self.count, self.lanes or self.count)
        epoch, at = divmod(visit, len(shards))
        return dataclasses.replace(self, index=(shards[at] + epoch) % self.count, lanes=0), epoch

    def open(self) -> Any:
        loader = self.make(self.index, self.count)
        if all(hasattr(loader, name) for name in ("state_dict", "load_state_dict")):
            return loader
        if isinstance(getattr(loader, "dataset", loader), IterableDataset):
            return as_shard(loader)
        raise JobError(
            f"{self} is a {type(loader).__name__}, which has no state_dict and load_state_dict; "
            "return a DataLoader over an iterable dataset, or a StatefulDataLoader from torchdata"
        )

    def verify(self, position: Position, *, strict: bool) -> None:
        positions = ShardReader(self, position).go_on(_BEFORE + _AFTER)
        ShardReader(self, positions[0])
        again = ShardReader(self, positions[_BEFORE], strict=strict)
        with again.restoring():
            for expected in positions[_BEFORE + 1 :]:
                again.take()
                again.expect(expected)

    def find_loose(self) -> frozenset[Path]:
        """If a restore gives other batches: the generators that it leaves in another state."""

        def trial(start: Position, batches: int) -> tuple[list[Position], dict[Path, int]]:
            reader = ShardReader(self, replace(start, digest=""), strict=True, search=True)
            positions = reader.go_on(batches)
            return positions, {path: fingerprint(each) for path, each in reader.held.items()}

        whole, before = trial(Position(turn="new"), _BEFORE + _AFTER)
        rest, after = trial(whole[_BEFORE], _AFTER)
        if [each.digest for each in whole[_BEFORE:]] == [each.digest for each in rest]:
            return frozenset()
        return frozenset(path for path in before if before[path] != after.get(path))

    def find_turn(self, last: bytes) -> Turn:
        """``last`` is the state at the end of the first epoch."""
        first = self._sample(Position(turn="new"))
        if self.seed.now.released or self._sample(Position(epoch=1, turn="new")) != first:
            return "new"
        second = Position(epoch=1, state=last, turn="restored", ended=True)
        try:
            if self._sample(second) == first:
                return "new"  # it does not shuffle
        except Exception as error:  # it allows one pass only, unless that state is past its end
            return "same" if isinstance(error.__cause__, EOFError) else "new"
        try:
            self.verify(second, strict=True)
        except JobError:
            return "same"  # its state leaves out how many epochs it has had
        return "restored"

    def _sample(self, start: Position) -> list[str]:
        """An epoch's batches after the first, which are read under the same seeds in any epoch."""
        positions = ShardReader(self, start, strict=True).go_on(_BEFORE + _AFTER)
        digests = [each.digest for each in positions if each.epoch == start.epoch]
        return digests[1:] or digests


class ShardReader:
    """It stays one batch ahead, to know that batch's digest and the end of the epoch."""

    def __init__(
        self, shard: Shard, position: Position, *, strict: bool = False, search: bool = False
    ) -> None:
        """Unless it is ``strict``, it reads up to a position whose state does not restore."""
        self._shard = self._lane = shard
        self._searches = search or bool(shard.loose)
        with shard.allow(LONG_WAIT) if position.count else nullcontext():
            self._go_to(position, strict=strict)

    def _go_to(self, position: Position, *, strict: bool) -> None:
        if position.turn != "same":
            try:
                with self.restoring() if position.state else nullcontext():
                    self._begin(position)
                self.expect(position)
                return
            except JobError:
                if strict or not position.state:
                    raise
        self._read_up_to(position)

    def _read_up_to(self, position: Position) -> None:
        """Open a new loader, and read past all that came before the position."""
        if (first := position.first) == UNCOUNTED:
            raise JobError(
                f"{self._shard} does not restore from its state_dict, and its batches had another "
                "size when the checkpoint was made; change the size back"
            )
        epoch = position.epoch if first else 0
        self._begin(replace(position, count=first, epoch=epoch, state=b"", digest="", ended=False))
        while self.position.count < position.count:
            self.take()
        self.expect(position)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, AssertionError, ValueError, EOFError) as error:
            raise self._unrestorable(f"raises {type(error).__name__}") from error

    def take(self) -> Any:
        batch, state = self._next, image.to_bytes(self._loader.state_dict())
        at = replace(self.position, count=self.position.count + 1, state=state, ended=False)
        if not self._read(at):
            if isinstance(self._loader, Resumable) and not self._loader.counts_passes:
                at = replace(at, turn="new")
            with nullcontext() if at.turn == "new" else self._slowly(at):
                self._move_on(at) if self._lane.lanes else self._turn(at)
        return batch

    def go_on(self, batches: int) -> list[Position]:
        positions = [self.position]
        for _ in range(batches):
            self.take()
            positions.append(self.position)
        return positions

    def expect(self, position: Position) -> None:
        if position.digest not in ("", self.position.digest):
            raise self._unrestorable("gives other batches")

    def _slowly(self, end: Position) -> AbstractContextManager[None]:
        """To find a later epoch's order, or to reach it, may take whole passes."""
        is_later = not self._lane.lanes or self._lane.visited(end.visit + 1)[1]
        return self._lane.allow(LONG_WAIT) if is_later else nullcontext()

    def _move_on(self, end: Position) -> None:
        """To the lane's next shard that has a batch."""
        ended, turn = self._shard, end.turn
        for visit in range(end.visit + 1, end.visit + 1 + ended.count):
            del self._loader, self._batches  # and their workers
            if (epoch := self._lane.visited(visit)[1]) and not turn:
                turn = ended.find_turn(end.state)
            if self._start(Position(end.count, epoch, first=end.count, turn=turn, visit=visit)):
                return
        self._require(False, end)

    def _turn(self, end: Position) -> None:
        at = replace(end, epoch=end.epoch + 1)
        if at.turn == "same":
            self._iterate(at, b"")
            self._require(self._read(at), at)
            return
        del self._loader, self._batches  # and their workers
        at = replace(at, turn=at.turn or self._shard.find_turn(at.state))
        if at.turn == "new":
            self._begin(replace(at, state=b"", first=at.count))
        elif at.turn == "restored":
            self._begin(replace(at, ended=True))
        else:  # the loader that has ended may have been restored
            self._read_up_to(replace(at, digest=""))

    def _begin(self, at: Position) -> None:
        if self._start(at):
            return
        if self._lane.lanes and not at.state:
            self._move_on(at)
            return
        if at.ended:  # some loaders go on into the next epoch, and the others end once more
            self._batches = iter(self._loader)
        elif at.state:
            raise self._unrestorable("gives other batches")
        self._require(at.ended and self._read(at), at)

    def _start(self, at: Position) -> bool:
        self._shard = self._lane.visited(at.visit)[0]
        self._open(at.epoch)
        if self._lane.lanes and not at.state and at.turn in ("restored", "same"):
            for epoch in range(at.epoch):
                self._iterate(replace(at, epoch=epoch), b"")
                while self._read(at):
                    pass
        self._iterate(at, at.state)
        return self._read(at)

    def _open(self, epoch: int) -> None:
        shard = self._shard
        seeding.seed_host(seeding.derive(shard.seed.now.order, "shard", shard.index, epoch))
        self._loader: Any = shard.open()
        self.held = Search([self._loader]).found if self._searches else {}
        parts = list(layers(self._loader, ("dataset", *SAMPLERS)))
        inner = [set_shard(part, shard.index) for part in parts if isinstance(part, Shuffled)]
        for dataset in (*inner, *layers(self._loader, _WRAPPED)):
            if any(map(is_unseeded, prepare_stream(dataset))):
                raise JobError(
                    f"{shard} is shuffled with no seed, so each process would have another "
                    "order; write shuffle(seed=...)"
                )
        held = (getattr(part, "generator", None) for part in parts)
        for generator in {each for each in held if epoch and isinstance(each, torch.Generator)}:
            # It is made anew, and would repeat the first epoch.
            generator.manual_seed(seeding.derive(generator.initial_seed(), "epoch", epoch))

    def _iterate(self, at: Position, state: bytes) -> None:
        for part in layers(self._loader, ("dataset", *SAMPLERS)):
            if hasattr(part, "set_epoch"):  # or `datasets` ignores a later epoch's state
                part.set_epoch(at.epoch)
        if isinstance(self._loader, Resumable):
            order = self._shard.seed.now.order
            self._loader.seed = seeding.derive(order, "pass", self._shard.index, at.count)
        with self._borrowing(at.epoch):  # alike in all shards, which may share out one order
            if state:
                self._loader.load_state_dict(image.from_bytes(state))
            try:
                self._batches = (iter_restored if state and not at.ended else iter)(self._loader)
            except StopIteration:  # torchdata miscounts once it has restored by reading past
                raise EOFError from None

    def _read(self, at: Position) -> bool:
        shard = self._shard
        if at.state:  # an epoch's first batch may draw its order, which a restore draws before
            seeding.seed_host(seeding.derive(shard.seed.now.order, "read", shard.index, at.count))
        with self._borrowing(shard.index, at.count):
            self._next = next(self._batches, _END)
        self.position = replace(at, digest=fingerprints.of_value(self._next))
        return self._next is not _END

    @contextmanager
    def _borrowing(self, *place: int) -> Iterator[None]:
        """Generators that no state restores draw by their place in the stream."""
        loose = [each for path, each in self.held.items() if path in self._shard.loose]
        seeds, own = self._shard.seed.now, list(map(fingerprint, loose))
        with seeding.kept(loose):
            for generator, twin in zip(loose, map(own.index, own), strict=True):
                reseed(generator, seeding.derive(seeds.order, "loose", seeds.held, twin, *place))
            yield

    def _require(self, has_batch: bool, at: Position) -> None:
        if not has_batch:
            raise JobError(
                f"{self._shard} has no batch in epoch {at.epoch}; use fewer shards, and have "
                "open_shard make a new loader each time"
            )

    def _unrestorable(self, what: str) -> JobError:
        return JobError(
            f"{self._shard} {what} when it is opened again and given its state_dict, so no other "
            "replica could take it over. Seed any order of its own. For a random map or for random "
            "numbers in loader workers, wrap the unshuffled dataset in paft.Shuffled, which "
            "restores them. If the data has changed, start a new run"
        )
