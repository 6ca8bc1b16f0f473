"""A rank's connection to the job. Rank 0 speaks for its replica and relays for the other ranks."""

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import zmq
from msgspec.structs import replace

from paft.control import addresses, directions, sockets, wire
from paft.protocol.member import Member, Notice, RankReport
from paft.protocol.messages import Claim, Dismiss, Greeting
from paft.protocol.orphan import Orphan
from paft.protocol.plans import FinishPlan
from paft.system import threads
from paft.text import encodable, shortened
from paft.timing import (
    COORDINATOR_SILENCE,
    ORPHAN_STAGGER,
    ORPHANED_AFTER,
    RANK_BEAT,
    RANK_SILENCE,
    RELAY_SILENCE,
    REPLICA_BEAT,
)

GREETING_BEATS = 240
LINGER_MS = 500
LONGEST_TEXT = 16_000  # characters of an error or a warning, which is repeated, stored and logged

Deliver = Callable[[Notice | wire.Entries], None]

# Under a launcher, one life's connections follow each other, and speak to the same coordinator.
_KEPT: dict[str, Claim] = {}


@dataclass(frozen=True)
class RankInfo:
    """Where a process stands in the job."""

    coordinator: str  # IP:PORT, unless there are directions
    life: int
    replica: int
    rank: int
    size: int
    address: str  # the IP address to listen on
    job: int = 0  # which of the script's jobs
    directions: int = -1  # the descriptor of its launcher's


class Listener(Protocol):
    """What a connection calls, on its thread."""

    def report(self) -> RankReport:
        """What goes out with the next beat, or a push."""

    def deliver(self, message: Notice | wire.Entries) -> None: ...

    def has_moved(self) -> bool:
        """Whether data has come from peers since the last beat."""

    def fail(self, error: threads.ThreadError) -> None:
        """The connection is dead."""


class Connection:
    """Owns a thread that does all the talking."""

    def __init__(self, info: RankInfo, listener: Listener, broadcast: Callable[[str], str]) -> None:
        """``broadcast`` hands rank 0's text to every rank of the replica."""
        self._listener = listener
        self._moves = 0  # beats in which data moved
        self._context = zmq.Context()
        self._outbox: deque[wire.Relayed | Literal["report", "close"]] = deque(["report"])
        self._bell = os.eventfd(1, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._end: _Relay | _Rank
        if info.rank:
            self._end = _Rank(self._context, broadcast(""), info.rank, listener.deliver)
        else:
            self._end = _Relay(self._context, info, listener.deliver, broadcast)
        self._thread = threads.start("paft-link", self._run, listener.fail)

    def push(self) -> None:
        self._post("report")

    def send(self, message: wire.Relayed) -> None:
        if isinstance(message, wire.Tell):
            event = replace(message.event, text=_bounded(message.event.text))
            message = replace(message, event=event)
        self._post(message)

    def close(self) -> None:
        self._post("close")
        self._thread.join()
        bell, self._bell = self._bell, -1
        os.close(bell)
        self._context.destroy(LINGER_MS)

    def _post(self, message: wire.Relayed | Literal["report", "close"]) -> None:
        self._outbox.append(message)
        if self._bell >= 0:
            os.eventfd_write(self._bell, 1)

    def _run(self) -> None:
        end, poller, beaten = self._end, zmq.Poller(), time.monotonic()
        poller.register(self._bell, zmq.POLLIN)
        for socket in end.sockets:
            poller.register(socket, zmq.POLLIN)
        while True:
            # Until it is connected a socket takes nothing, so wake as soon as it does.
            poller.modify(end.sockets[0], zmq.POLLIN | (zmq.POLLOUT if end.owes else 0))
            ready = dict(poller.poll(int(end.beat * 1000)))
            if self._bell in ready:
                os.eventfd_read(self._bell)
            end.receive()
            while self._outbox:
                if (message := self._outbox.popleft()) == "close":
                    end.flush()
                    return
                end.take(self._report() if isinstance(message, str) else message)
            if (now := time.monotonic()) - beaten >= end.beat:
                beaten = now
                if self._listener.has_moved():
                    self._moves += 1
                end.pulse(self._report())
            end.flush()

    def _report(self) -> RankReport:
        """Data that moves is progress, although the training thread stands and waits for it."""
        report = self._listener.report()
        progress = report.activity.progress + self._moves
        activity = replace(report.activity, progress=progress)
        trouble = report.trouble and (report.trouble[0], _bounded(report.trouble[1]))
        return replace(report, activity=activity, trouble=trouble, fatal=_bounded(report.fatal))


def _bounded(text: str) -> str:
    return encodable(shortened(text, LONGEST_TEXT))


class _Rank:
    beat = RANK_BEAT
    owes = False

    def __init__(self, context: sockets.Context, relay: str, rank: int, deliver: Deliver) -> None:
        self.sockets = [sockets.connect(context, relay, str(rank), queue=True)]
        self._relay, self._deliver = relay, deliver
        self._unanswered = 0

    def receive(self) -> None:
        for (data,) in sockets.drain(self.sockets[0]):
            self._unanswered = 0
            if not isinstance(message := wire.from_relay.decode(data), Greeting):
                self._deliver(message)

    def take(self, message: RankReport | wire.Relayed) -> None:
        sockets.offer(self.sockets[0], wire.encode(message))

    def pulse(self, report: RankReport) -> None:
        self.take(report)
        self._unanswered += 1
        if self._unanswered * RANK_BEAT > RELAY_SILENCE:
            self._deliver(Dismiss(0, f"waited {RELAY_SILENCE:.0f} s for rank 0 at {self._relay}"))

    def flush(self) -> None:
        pass


class _Relay:
    beat = REPLICA_BEAT

    def __init__(
        self,
        context: sockets.Context,
        info: RankInfo,
        deliver: Deliver,
        broadcast: Callable[[str], str],
    ) -> None:
        self._info, self._deliver = info, deliver
        kept = None if info.coordinator else _KEPT
        self._member = Member(info.life, info.replica, info.size, info.job, kept)
        name = f"{wire.MEMBER_PREFIX}{info.life}"
        self.sockets = [sockets.connect(context, "", name)]
        self._directions = directions.Directions(())
        self._follow(directions.Directions((info.coordinator,) if info.coordinator else ()))
        self._follow(directions.read(info.directions))
        if info.size > 1:
            router, address = sockets.listen(context, addresses.join(info.address, 0))
            self.sockets.append(router)
            broadcast(address)
        self._relayed: deque[wire.Relayed] = deque()
        self._due = False  # a status is to be sent
        self._said: object = None
        # Beats, not seconds: a stopped process blames nobody. A stand-in gives no orders.
        self._beats = self._answered = self._ordered = 0
        self._place = 0  # in the last plan
        self._orphan: Orphan | None = None
        self._ranks: dict[int, tuple[int, RankReport]] = {}

    @property
    def owes(self) -> bool:
        return not self._orphan and (self._due or bool(self._relayed))

    def receive(self) -> None:
        for (data,) in sockets.drain(self.sockets[0]):
            message, self._answered = wire.from_coordinator.decode(data), self._beats
            if self._orphan:
                continue
            if isinstance(message, wire.Entries):
                self._send(message.rank, message)
                continue
            self._ordered = self._beats if message.epoch else self._ordered
            self._place = getattr(message, "index", self._place)
            finish = isinstance(message, FinishPlan)
            self._due |= finish or message.epoch > self._member.epoch
            self._announce(self._member.hear(message))
        if self._info.size > 1:
            for _, data in sockets.drain(self.sockets[1]):
                self.take(wire.from_rank.decode(data))

    def take(self, message: RankReport | wire.Relayed) -> None:
        if not isinstance(message, RankReport):
            self._relayed.append(message)
            return
        self._ranks[message.rank] = self._beats, message
        self._announce(self._member.report(message))
        news = self._member.news()
        self._due |= news != self._said
        self._said = news

    def pulse(self, report: RankReport) -> None:
        self._beats += 1
        self.take(report)
        self._due = True
        if self._beats % GREETING_BEATS == 0:
            for rank in range(1, self._info.size):
                self.sockets[1].send_multipart([str(rank).encode(), wire.encode(Greeting(0))])
        for heard, last in self._ranks.values():
            if (self._beats - heard) * REPLICA_BEAT > RANK_SILENCE:
                busy = replace(last.activity, waiting=False)
                self._member.report(replace(last, activity=busy))
        self._follow(directions.read(self._info.directions))
        self._orphan = self._orphan or self._give_up()

    def flush(self) -> None:
        dealer = self.sockets[0]
        if self._orphan:
            while (status := self._member.status()) and (order := self._orphan.answer(status)):
                self._announce(self._member.hear(order))
                if isinstance(order, Dismiss):
                    break
            return
        if self._due:
            status = self._member.status()
            self._due = status is not None and not sockets.offer(dealer, wire.encode(status))
        while self._relayed and sockets.offer(dealer, wire.encode(self._relayed[0])):
            self._relayed.popleft()

    def _follow(self, given: directions.Directions | None) -> None:
        if given:
            sockets.redirect(self.sockets[0], self._directions.coordinator, given.coordinator)
            self._directions = given

    def _give_up(self) -> Orphan | None:
        told = self._directions.leaving or any(last.warned for _, last in self._ranks.values())
        since, limit = (
            (self._ordered, ORPHANED_AFTER) if told else (self._answered, COORDINATOR_SILENCE)
        )
        if (waited := (self._beats - since) * REPLICA_BEAT) <= limit + self._place * ORPHAN_STAGGER:
            return None
        where = ", ".join(self._directions.coordinator)
        reason = f"waited {waited:.0f} s for the coordinator at {where}"
        return Orphan(self._member.epoch, reason, preempted=told)

    def _announce(self, notices: list[Notice]) -> None:
        for notice in notices:
            for rank in reversed(range(self._info.size)):
                self._send(rank, notice)

    def _send(self, rank: int, message: Notice | wire.Entries) -> None:
        if rank:
            self.sockets[1].send_multipart([str(rank).encode(), wire.encode(message)])
        else:
            self._deliver(message)
