"""Connects the commit protocol to its members' sockets."""

import secrets
import time

import msgspec
import zmq

from paft import events
from paft.control import sockets, wire
from paft.control.checkpoint_events import CheckpointEvents
from paft.control.rendezvous import RendezvousServer
from paft.protocol.coordinator import Coordinator
from paft.protocol.messages import Status
from paft.protocol.recovery import ProtocolRecord
from paft.protocol.roster import Send

TICK = 0.05
LONGEST_TICK = 0.5
BATCH = 4096  # messages between two advances, so that a flood cannot starve the timers


class Server:
    def __init__(self, router: sockets.Socket, epoch: int, record: ProtocolRecord) -> None:
        self._router, self._rendezvous, self._checkpoints = (
            router,
            RendezvousServer(),
            CheckpointEvents(),
        )
        self._looked = time.monotonic()
        self.now = 0.0
        self.crawling = False  # a member has said so since the last poll
        self.told: list[events.Saving | events.Note] = []
        self.protocol = Coordinator(epoch, record, self.now, lambda: secrets.token_hex(4))

    def poll(self) -> list[tuple[str, bytes]]:
        """Wait up to a tick, take in what members sent, and return what others sent."""
        self._router.poll(int(TICK * 1000))
        # Time in which this process stood still must not count as its peers' silence.
        before, self._looked = self._looked, time.monotonic()
        self.now += min(self._looked - before, LONGEST_TICK)
        others, self.crawling = [], False
        for _ in range(BATCH):
            try:
                sender, *frames = self._router.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            name = sender.decode(errors="replace")
            if name.startswith(wire.MEMBER_PREFIX):
                self._take(sender, frames[-1])
            else:
                others.append((name, frames[-1]))
        return others

    def send(self, name: str, message: msgspec.Struct) -> None:
        self._router.send(name.encode(), zmq.SNDMORE)
        self._router.send(wire.encode(message))

    def order(self, send: Send) -> None:
        self.send(f"{wire.MEMBER_PREFIX}{send.life}", send.order)

    def tell(self, message: wire.Tell) -> None:
        self.told += self._checkpoints.hear(message.event, message.ranks, once=message.once)

    def _take(self, sender: bytes, data: bytes) -> None:
        try:
            message = wire.from_member.decode(data)
        except msgspec.DecodeError:
            return
        if isinstance(message, Status):
            self.protocol.receive(message, self.now)
        elif isinstance(message, wire.Tell):
            self.tell(message)
        elif isinstance(message, wire.Crawling):
            self.crawling = True
        else:
            for asker, entries in self._rendezvous.handle(sender, message):
                self._router.send_multipart([asker, wire.encode(entries)])
