"""The results of work between steps, which travel straight from one rank to another.

Control messages carry only a ``Parcel``, which names the bytes. A shelf's thread serves what it has
and fetches what it wants, so results travel while the script computes.
"""

import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import zmq
from msgspec import DecodeError, Struct, msgpack
from xxhash import xxh3_128, xxh3_128_hexdigest

from paft.control import addresses, sockets
from paft.control.stock import Memory, Stock
from paft.protocol.messages import Claim, Label, Parcel
from paft.system import threads
from paft.timing import FETCH_AGAIN, LAST_SILENCE, RANK_SILENCE, TICK

LEAST_PIECE, LARGEST_PIECE = 64 << 10, 4 << 20


class _Request(Struct, frozen=True, tag=True, array_like=True):
    task: str
    parcel: Parcel
    start: int
    size: int


class _Offer(Struct, frozen=True, tag=True, array_like=True):
    """Fetch this, and say when you have it."""

    claim: Claim
    item: int
    parcel: Parcel
    address: str


class _Kept(Struct, frozen=True, tag=True, array_like=True):
    task: str
    parcel: Parcel
    address: str


_MESSAGE: msgpack.Decoder[_Request | _Offer | _Kept] = msgpack.Decoder(_Request | _Offer | _Kept)
_REQUEST = msgpack.Decoder(_Request)


@dataclass
class _Section:
    """One task's results."""

    claim: Claim
    held: dict[Parcel, Memory] = field(default_factory=dict)
    items: dict[int, Parcel] = field(default_factory=dict)  # some are only on their way
    wanted: dict[Parcel, "_Want"] = field(default_factory=dict)
    copies: dict[Parcel, str] = field(default_factory=dict)  # the first shelf that said so
    served: float = 0.0  # when a piece last went
    damage: str = ""
    fetched: bool = False  # this rank is at the task, and not only a keeper


@dataclass
class _Want:
    section: _Section
    parcel: Parcel
    address: str = ""
    offered: bool = False
    data: Memory | None = None
    filled: int = 0
    checksum: xxh3_128 = field(default_factory=xxh3_128)


@dataclass
class _Peer:
    """Another shelf. It is asked for one piece at a time."""

    used: float
    dealer: sockets.Socket | None = None
    outbox: list[bytes] = field(default_factory=list)
    queue: deque[_Want] = field(default_factory=deque)
    asked: float | None = None
    piece: int = LEAST_PIECE


class Shelf:
    def __init__(self) -> None:
        self.address = ""
        self._sections: dict[str, _Section] = {}
        self._peers: dict[str, _Peer] = {}
        self._stock, self._changed = Stock(), threading.Condition()
        self.moved = 0.0  # when a piece last came
        self._thread: threading.Thread | None = None

    def open(self, ip: str) -> str:
        if not self._thread:
            router, self.address = sockets.listen(zmq.Context(), addresses.join(ip, 0))
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            self._thread = threads.start("paft-shelf", lambda: self._run(router))
        return self.address

    def close_if_empty(self) -> None:
        with self._changed:
            self._stock = Stock()
            if self._sections or not self._thread:
                return
            thread, self._thread, self.address = self._thread, None, ""
        os.eventfd_write(self._bell, 1)
        thread.join()
        os.close(self._bell)
        self._peers = {}

    def allocate(self, nbytes: int) -> Memory:
        with self._changed:
            return self._stock.take(nbytes)

    def put(self, claim: Claim, item: int, data: Memory) -> Parcel:
        parcel = parcel_of(data)
        with self._changed:
            section = self._section(claim)
            section.held[parcel], section.items[item] = data, parcel
        return parcel

    def spread(
        self,
        claim: Claim,
        item: int,
        parcel: Parcel,
        keepers: Mapping[int, str],
        progress: Callable[[], bool],
    ) -> int | None:
        """Have all keepers fetch a result. Return the first that has it, unless all are silent."""
        offer = _Offer(claim, item, parcel, self.address)
        with self._changed:
            section = self._section(claim)
            for _ in range(round(RANK_SILENCE / FETCH_AGAIN) if keepers else 0):
                for address in keepers.values():
                    self._peer(address).outbox.append(msgpack.encode(offer))
                if self._await(lambda: parcel in section.copies, lambda: section.served, progress):
                    break
            keeper = section.copies.get(parcel)
        return next((life for life, address in keepers.items() if address == keeper), None)

    def fetch(
        self, claim: Claim, sources: Iterable[tuple[Parcel, str]], progress: Callable[[], bool]
    ) -> str:
        """Bring these here. Return the address of a source that is silent, if that fails.

        Another try goes on where this one has stopped.
        """
        with self._changed:
            section = self._section(claim)
            section.fetched = True
            due = [(parcel, at) for parcel, at in sources if parcel not in section.held]
            for parcel, address in due:
                self._want(section, parcel, address)

            def is_over() -> bool:
                while due and due[-1][0] in section.held:
                    due.pop()
                return bool(section.damage or not due)

            self._await(is_over, lambda: self.moved, progress)
            if section.damage:
                raise ConnectionError(section.damage)
            return due[-1][1] if due else ""

    def get(self, claim: Claim, parcel: Parcel) -> Memory:
        with self._changed:
            return self._sections[claim.task].held[parcel]

    def listing(self, claim: Claim) -> dict[int, Label]:
        with self._changed:
            section = self._sections.get(claim.task) or _Section(claim)
            return {item: each for item, each in section.items.items() if each in section.held}

    def claims(self) -> list[Claim]:
        with self._changed:
            return [section.claim for section in self._sections.values()]

    def has_fetched(self) -> bool:
        """It is the same on all the ranks of a replica."""
        with self._changed:
            return any(section.fetched for section in self._sections.values())

    def forget(self, tasks: Iterable[str]) -> None:
        with self._changed:
            for task in tasks:
                if section := self._sections.pop(task, None):
                    section.held.clear()
                    section.wanted.clear()

    def trim(self) -> None:
        """Call it once a step."""
        with self._changed:
            self._stock.trim()

    def _await(
        self, done: Callable[[], bool], moved: Callable[[], float], progress: Callable[[], bool]
    ) -> bool:
        """False after a long silence. ``progress`` says whether a short one is to end the wait."""
        os.eventfd_write(self._bell, 1)
        start = time.monotonic()
        while not self._changed.wait_for(done, TICK):
            silence = time.monotonic() - max(start, moved())
            if progress() and silence >= 2 * TICK:
                break
            if silence >= FETCH_AGAIN:
                return False
        return True

    def _section(self, claim: Claim) -> _Section:
        return self._sections.setdefault(claim.task, _Section(claim))

    def _peer(self, address: str) -> _Peer:
        peer = self._peers.setdefault(address, _Peer(0.0))
        peer.used = time.monotonic()
        return peer

    def _want(self, section: _Section, parcel: Parcel, address: str) -> _Want:
        want = section.wanted.setdefault(parcel, _Want(section, parcel))
        if want.address != address:
            want.address = address
            self._peer(address).queue.append(want)
        return want

    # The shelf's thread.

    def _run(self, router: sockets.Socket) -> None:
        try:
            while True:
                with self._changed:
                    if not self.address:
                        return
                    peers = [(at, self._attend(at, router.context)) for at in list(self._peers)]
                dealers = {dealer: address for address, dealer in peers if dealer}
                poller = zmq.Poller()
                for each in self._bell, router, *dealers:
                    poller.register(each, zmq.POLLIN)
                for ready, _ in poller.poll(int(FETCH_AGAIN * 1000) if dealers else None):
                    if ready is router:
                        for asker, *_, message in sockets.drain(router):
                            with suppress(DecodeError), self._changed:
                                self._hear(router, asker, message)
                    elif ready in dealers:
                        self._receive(dealers[ready], *ready.recv_multipart(copy=False))
                    else:
                        os.eventfd_read(self._bell)
        finally:
            router.context.destroy(0)

    def _attend(self, address: str, context: sockets.Context) -> sockets.Socket | None:
        """Send what is due to another shelf."""
        peer, now = self._peers[address], time.monotonic()
        if peer.asked is not None and now - peer.asked >= FETCH_AGAIN:
            for want in peer.queue:  # whoever still waits for them will say where they are now
                want.address = "" if want.address == address else want.address
            peer.queue, peer.asked = deque(), None
        while peer.queue and peer.asked is None:
            want = peer.queue[0]
            if want.address == address and want.section.wanted.get(want.parcel) is want:
                request = _Request(want.section.claim.task, want.parcel, want.filled, peer.piece)
                peer.outbox.append(msgpack.encode(request))
                peer.asked = peer.used = now
            else:
                peer.queue.popleft()
        peer.dealer = peer.dealer or sockets.connect(
            context, address, secrets.token_hex(8), queue=True
        )
        while peer.outbox:
            sockets.offer(peer.dealer, peer.outbox.pop(0))
        if now - peer.used < LAST_SILENCE:
            return peer.dealer
        del self._peers[address]
        peer.dealer.close()
        return None

    def _hear(self, router: sockets.Socket, asker: bytes, data: bytes) -> None:
        message = _MESSAGE.decode(data)
        if isinstance(message, _Offer):
            section = self._section(message.claim)
            section.items.setdefault(message.item, message.parcel)
            if message.parcel in section.held:
                self._confirm(section, message.parcel, message.address)
            else:
                self._want(section, message.parcel, message.address).offered = True
        elif (known := self._sections.get(message.task)) and message.parcel in known.held:
            if isinstance(message, _Kept):
                known.copies.setdefault(message.parcel, message.address)
                self._changed.notify_all()
            else:
                piece = known.held[message.parcel][message.start : message.start + message.size]
                router.send_multipart([asker, data, piece.data], copy=False)
                known.served = time.monotonic()

    def _receive(self, address: str, echo: zmq.Frame, piece: zmq.Frame) -> None:
        request = _REQUEST.decode(echo.bytes)
        with self._changed:
            peer, section = self._peers[address], self._sections.get(request.task)
            # A piece that took long would hold up the heartbeats that share its link.
            quick = peer.asked is not None and time.monotonic() - peer.asked < 2 * TICK
            size = 2 * peer.piece if quick else peer.piece // 2
            peer.piece, peer.asked = min(max(size, LEAST_PIECE), LARGEST_PIECE), None
            want = section.wanted.get(request.parcel) if section else None
            if not want or want.filled != request.start:  # it answers an earlier try
                return
            if want.data is None:
                want.data = self._stock.take(want.parcel.nbytes)
            data, start, want.filled = want.data, want.filled, want.filled + len(piece)
            self.moved = time.monotonic()
        data[start : want.filled] = np.frombuffer(piece.buffer, np.uint8)
        want.checksum.update(data[start : want.filled].data)
        if want.filled == want.parcel.nbytes:
            with self._changed:
                self._complete(want, data, address)

    def _complete(self, want: _Want, data: Memory, address: str) -> None:
        section = want.section
        section.wanted.pop(want.parcel, None)
        if want.checksum.hexdigest() != want.parcel.digest:
            section.damage = f"a result from the rank at {address} failed its checksum"
        else:
            section.held.setdefault(want.parcel, data)
            if want.offered:
                self._confirm(section, want.parcel, address)
        self._changed.notify_all()

    def _confirm(self, section: _Section, parcel: Parcel, address: str) -> None:
        kept = _Kept(section.claim.task, parcel, self.address)
        self._peer(address).outbox.append(msgpack.encode(kept))


def parcel_of(data: Memory) -> Parcel:
    return Parcel(xxh3_128_hexdigest(data.data), len(data))
