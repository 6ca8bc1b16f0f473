"""The coordinator process: it serves the commit protocol and the fleet's supervisor."""

import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import zmq

from paft import events
from paft.control import sockets
from paft.control.ledger import Epoch, Record
from paft.control.switchboard import Switchboard
from paft.fleet import messages as fleet
from paft.fleet import supervisor
from paft.protocol import roster, signals
from paft.protocol.messages import Plan

TOUCH_INTERVAL = 1.0
LINGER_MS = 1000

_DECODER: msgspec.msgpack.Decoder[fleet.ToSupervisor] = msgspec.msgpack.Decoder(fleet.ToSupervisor)


def serve(address: str, run_dir: Path, ready: Callable[[str], None] = lambda _: None) -> int:
    """Coordinate the run until it ends (0), or until another coordinator takes it over (1)."""
    context: sockets.Context = zmq.Context()
    try:
        router, address = sockets.listen(context, address)
        service = _Service(router, Epoch(run_dir, address), run_dir)
        ready(address)
        return service.run()
    finally:
        context.destroy(LINGER_MS)


def _last_commit(run_dir: Path) -> int | None:
    for event in events.read_back(run_dir, 1 << 20):
        if isinstance(event, events.Committed | events.Began):
            return event.step if isinstance(event, events.Committed) else None
    return None


class _Service:
    def __init__(self, router: sockets.Socket, epoch: Epoch, run_dir: Path) -> None:
        self._epoch, self._stored = epoch, epoch.inherited
        self._log = events.EventLog(run_dir)
        self._switchboard = Switchboard(router, epoch.number, self._stored.protocol)
        self._supervisor = supervisor.Supervisor(epoch.number, self._stored.supervisor, 0.0)
        self._pending: deque[roster.Effect | supervisor.Effect] = deque()
        restarted = self._stored != Record()
        self._pending.append(events.CoordinatorStarted(epoch.number, restarted))
        self._last_commit = _last_commit(run_dir) if restarted else None

    def run(self) -> int:
        switchboard, touched = self._switchboard, 0.0
        while not self._supervisor.done:
            for sender, data in switchboard.poll():
                try:
                    message = _DECODER.decode(data)
                except msgspec.DecodeError:
                    continue
                self._pending += self._supervisor.receive(sender, message, switchboard.now)
            if switchboard.crawling:
                self._supervisor.congested(switchboard.now)
            self._pending += switchboard.told
            switchboard.told.clear()
            self._pending += self._supervisor.tick(switchboard.now)
            if not self._act():
                print("paft: another coordinator has taken this run over", file=sys.stderr)
                return 1
            if switchboard.now - touched >= TOUCH_INTERVAL:
                touched = switchboard.now
                self._epoch.touch()
        self._epoch.store(msgspec.structs.replace(self._stored, ended=True))
        self._epoch.release()
        self._log.close()
        return 0

    def _act(self) -> bool:
        """Let the two machines settle; then store, check the epoch, and only then be heard."""
        protocol, now, pending = self._switchboard.protocol, self._switchboard.now, self._pending
        logged: list[events.Event] = []
        sends: list[roster.Send | fleet.Send] = []
        decided = False
        while True:
            if not pending:
                pending += protocol.advance(now)
            if not pending:
                break
            effect = pending.popleft()
            if isinstance(effect, roster.Send | fleet.Send):
                sends.append(effect)
                decided |= isinstance(effect, roster.Send) and isinstance(effect.order, Plan)
                continue
            decided = True
            if isinstance(effect, events.Event):
                if isinstance(effect, events.Committed | events.Began):
                    logged_before, self._last_commit = self._last_commit, None
                    if isinstance(effect, events.Committed) and effect.step == logged_before:
                        continue  # the last coordinator logged it, but nobody heard of it
                effect.time = effect.time or time.time()
                logged.append(effect)
                pending += self._supervisor.publish(effect, now)
            elif isinstance(effect, signals.ToProtocol):
                protocol.observe(effect, now)
            else:
                pending += self._supervisor.observe(effect, now)
        if decided:
            record = Record(protocol.ledger(), self._supervisor.memo())
            if record != self._stored:
                self._epoch.store(record)
                self._stored = record
        if self._epoch.overtaken:
            return False
        for event in logged:
            self._log.write(event)
        for send in sends:
            if isinstance(send, roster.Send):
                self._switchboard.order(send)
            else:
                self._switchboard.send(send.to, send.message)
        return True
