"""One rank's way through a task: it claims items, hands their results in, and fetches the rest."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from msgspec.structs import replace

from paft.checkpoint.internal import CheckpointError, ReplicaRanks, flatten, image
from paft.control.shelf import Shelf, parcel_of
from paft.control.stock import Memory
from paft.protocol.messages import Claim, Grant, Label, Parcel
from paft.timing import LONG_WAIT, RELAY_SILENCE
from paft.training.connection.coordinator import CoordinatorClient

if TYPE_CHECKING:
    from paft.training.runtime import Runtime

INLINE_BYTES = 2048  # up to this, a result that is not a map's travels in control messages

SHELF = Shelf()  # the process's, as a restarted replica runs through the script's earlier jobs too


class Task:
    """Yields the items that this replica is to do. Put each one's result in ``done``.

    Rank 0's results stand for the replica. Without a ``link``, the replica does every item.
    """

    def __init__(
        self, link: "Runtime | CoordinatorClient | None", ranks: ReplicaRanks, claim: Claim
    ) -> None:
        self._link, self.ranks, self._claim = link, ranks, claim
        self._coordinator: CoordinatorClient | None = (
            link if link is None or isinstance(link, CoordinatorClient) else link.coordinator
        )
        self.done: dict[int, Memory] = {}
        self.results: Sequence[Memory] = ()  # of all items, unless the other ranks skip the task
        self.labels: Sequence[Label] = ()
        self._made: dict[int, Label] = {}
        self._began = 0.0  # to fetch
        self._heard = 0  # plans, until the last claim

    def __iter__(self) -> Iterator[int]:
        if self._coordinator:
            try:
                yield from self._shared(self._coordinator)
            finally:
                self._coordinator.rank.release()
            if self.results or self._claim.for_leader:
                return
            self.ranks = ReplicaRanks(0, 1)
        yield from range(self._claim.count)
        self.results = [self.ranks.broadcast(data) for data in self.done.values()]

    @property
    def digests(self) -> list[str]:
        pairs = zip(self.labels or [b""] * len(self.results), self.results, strict=True)
        return [(at if isinstance(at, Parcel) else parcel_of(data)).digest for at, data in pairs]

    def encode(self, value: object) -> Memory:
        with self.unhurried():
            return encode(None if self.ranks.rank else value)

    def progress(self) -> None:
        """So that a long task is not taken for a hang."""
        if self._coordinator:
            self._coordinator.rank.work()

    def note_item(self, seconds: float) -> None:
        if self._coordinator and not self._claim.lasting:
            self._coordinator.rank.note_item(seconds)

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        """Copying a result takes as long as it is large."""
        rank = self._coordinator.rank if self._coordinator else None
        before = rank.allow(LONG_WAIT) if rank else 0.0
        try:
            yield
        finally:
            if rank:
                rank.allow(before)

    def _shared(self, coordinator: CoordinatorClient) -> Iterator[int]:
        claim = replace(self._claim, results=SHELF.listing(self._claim))
        while (grant := self._ask(coordinator, claim)).sources or not grant.results:
            claim = replace(self._claim, version=grant.version)
            self._began = self._began if grant.sources else 0.0
            if grant.recount:
                claim = replace(claim, results=SHELF.listing(claim) | self._made)
            elif grant.items:
                yield from (item for item in grant.items if item not in self.done)
                claim = self._hand_in(coordinator, claim, grant)
            elif grant.sources:
                claim = replace(claim, fetched=self._fetch(coordinator, grant))
            else:
                return
        self.labels = grant.results
        self.results = [
            SHELF.get(claim, each) if isinstance(each, Parcel) else np.frombuffer(each, np.uint8)
            for each in grant.results
        ]
        self.done.clear()

    def _hand_in(self, coordinator: CoordinatorClient, claim: Claim, grant: Grant) -> Claim:
        """An item of a map is finished once a second replica has its result."""
        copies: dict[int, int] = {}
        for item in () if self.ranks.rank else grant.items:
            if len(data := self.done[item]) <= (0 if claim.given else INLINE_BYTES):
                self._made[item] = data.tobytes()
                continue
            open_shelf(coordinator)
            parcel = self._made[item] = SHELF.put(self._claim, item, data)
            keeper = SHELF.spread(self._claim, item, parcel, grant.keepers, self._moves)
            copies |= {} if keeper is None else {item: keeper}
        results = {item: self._made[item] for item in grant.items if item in self._made}
        return replace(claim, results=results, copies=copies)

    def _fetch(self, coordinator: CoordinatorClient, grant: Grant) -> bool:
        open_shelf(coordinator)
        sources = [(cast(Parcel, grant.results[item]), at) for item, at in grant.sources.items()]
        self._began = self._began or time.monotonic()
        silent = SHELF.fetch(self._claim, sources, self._moves)
        if silent and time.monotonic() - max(self._began, SHELF.moved) >= RELAY_SILENCE:
            raise TimeoutError(
                f"waited {RELAY_SILENCE:.0f} s for a result from the rank at {silent}; hosts must "
                "be able to reach each other on any TCP port"
            )
        return not silent

    def _moves(self) -> bool:
        """Whether the other shelf may be gone, as a loss brings a new plan."""
        assert self._coordinator
        self._coordinator.check()
        self.progress()
        return self._coordinator.rank.plans_heard > self._heard

    def _ask(self, coordinator: CoordinatorClient, claim: Claim) -> Grant:
        script = coordinator.rank.claim(claim)
        if self._link and not isinstance(self._link, CoordinatorClient):
            grant = self._link.run(script)
        else:
            try:
                while True:
                    answered = cast(Callable[[], bool], next(script))
                    coordinator.flush()
                    coordinator.wait_for(answered)
            except StopIteration as end:
                grant = end.value
        self._heard = coordinator.rank.plans_heard
        SHELF.forget(grant.freed)
        return grant


def open_shelf(coordinator: CoordinatorClient) -> None:
    coordinator.rank.note_shelf(SHELF.open(coordinator.address))


def encode(value: object) -> Memory:
    if value is None:
        return np.empty(0, np.uint8)
    try:
        captured = flatten({"result": value})
    except CheckpointError as error:
        reason = str(error).partition(". Give it")[0].replace("cannot store", "cannot send")
        raise UnsendableError(f"{reason}; return plain values and tensors") from None
    if split := [each.tensor.name for each in captured.layout.shards if each.tensor.split]:
        raise UnsendableError(f"cannot send {split[0]!r}, a DTensor; return its full_tensor()")
    return image.pack(captured, SHELF.allocate)


def decode(data: Memory) -> Any:
    return image.from_bytes(data, SHELF.allocate) if len(data) else None


class UnsendableError(TypeError):
    """A result cannot travel to other replicas."""
