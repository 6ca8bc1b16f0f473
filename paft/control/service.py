"""The coordinator process: it serves the commit protocol and the fleet's supervisor."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

import msgspec
import zmq

from paft import events
from paft.control import addresses, sockets
from paft.control.server import Server
from paft.control.store import EtcdJob, open_store
from paft.control.store.files import RunFolder
from paft.control.store.interface import EpochClaim, Record
from paft.control.store.recorder import LeaseLostError, Recorder
from paft.fleet import state
from paft.fleet.messages import Envelope, ToSupervisor
from paft.fleet.supervisor import Supervisor
from paft.protocol import signals
from paft.protocol.coordinator.state import Effect, Send
from paft.protocol.plans import Plan

LINGER_MS = 1000

_DECODER: msgspec.msgpack.Decoder[ToSupervisor] = msgspec.msgpack.Decoder(ToSupervisor)


def serve(
    claim: EpochClaim,
    folder: RunFolder,
    ready: Callable[[str], None] = lambda _: None,
    *,
    etcd: EtcdJob | None = None,
    bind: str = "",
) -> bool:
    """Coordinate the run until it ends or this host leaves. False if another has taken it over.

    It listens at ``bind``, if that is not the claim's address.
    """
    with ExitStack() as stack:
        context = zmq.Context()
        stack.callback(context.destroy, LINGER_MS)
        router, bound = sockets.listen(context, bind or claim.address)
        address = addresses.join(addresses.split(claim.address)[0], addresses.split(bound)[1])
        recorder = Recorder(open_store(etcd or folder), folder.path, router)
        stack.callback(recorder.close)
        try:
            epoch = recorder.claim(EpochClaim(claim.epoch, address, claim.holder))
            ready(address)
            while _Service(router, epoch, claim.holder, recorder).run():
                epoch = recorder.claim(EpochClaim(epoch + 1, address, claim.holder))
        except LeaseLostError:
            return False
        recorder.release()
        return True


class _Service:
    def __init__(self, router: sockets.Socket, epoch: int, holder: str, recorder: Recorder) -> None:
        self._recorder = recorder
        stored = recorder.stored
        self._supervisor = Supervisor(epoch, stored.supervisor, 0.0, holder, stored.catches)
        self._server = Server(router, epoch, stored.protocol, self._supervisor.launched)
        self._pending: deque[Effect | state.Effect] = deque()
        restarted = stored != Record(catches=stored.catches)
        self._pending.append(events.CoordinatorStarted(epoch, restarted))
        self._last_commit = recorder.last_commit() if restarted else None

    def run(self) -> bool:
        """Whether the launch has given way to another, which then starts with a clean record."""
        server = self._server
        while not self._supervisor.done and not self._supervisor.relaunched:
            if self._supervisor.handed_over:
                return False
            while self._recorder.told:
                server.tell(self._recorder.told.pop(0))
            for sender, data in server.poll():
                try:
                    message = _DECODER.decode(data)
                except msgspec.DecodeError:
                    continue
                self._pending += self._supervisor.receive(sender, message, server.now)
            if server.crawling:
                self._supervisor.congested(server.now)
            self._pending += server.told
            server.told.clear()
            if self._supervisor.is_outnumbered(server.now):
                self._recorder.offer()
                self._act()
                continue  # reports may have come meanwhile
            self._pending += self._supervisor.tick(server.now)
            self._act()
        self._recorder.end()
        return self._supervisor.relaunched

    def _act(self) -> None:
        """Let the two machines settle; then store, check the epoch, and only then be heard."""
        protocol, now, pending = self._server.protocol, self._server.now, self._pending
        logged: list[events.Event] = []
        sends: list[Send | Envelope] = []
        decided = False
        while True:
            if not pending:
                pending += protocol.advance(now)
            if not pending:
                break
            effect = pending.popleft()
            if isinstance(effect, Send | Envelope):
                sends.append(effect)
                decided |= isinstance(effect, Send) and isinstance(effect.order, Plan)
                continue
            decided = True
            if isinstance(effect, events.Event):
                if isinstance(effect, events.Committed | events.Began):
                    logged_before, self._last_commit = self._last_commit, None
                    if isinstance(effect, events.Committed) and effect.step == logged_before:
                        continue  # the last coordinator logged it, but nobody heard of it
                    if isinstance(effect, events.Began) and effect.rollback and logged_before:
                        # If every replica was lost with it, only the log knows how far they got.
                        effect.lost_steps = max(effect.lost_steps, logged_before - effect.step)
                effect.time = effect.time or time.time()
                logged.append(effect)
                pending += self._supervisor.publish(effect, now)
            elif isinstance(effect, signals.ToProtocol):
                protocol.observe(effect, now)
            else:
                pending += self._supervisor.observe(effect, now)
        ours = protocol.record() if decided else self._recorder.stored.protocol
        self._supervisor.follow(ours)
        self._recorder.keep(Record(ours, self._supervisor.record()), logged)
        for send in sends:
            if isinstance(send, Send):
                self._server.order(send)
            else:
                self._server.send(send.to, send.message)
