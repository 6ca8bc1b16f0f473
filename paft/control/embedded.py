"""A coordinator on a thread, for a script that runs without ``paft run``.

Nothing restarts a replica here, so the loss of one ends them all.
"""

import logging
import math
import threading

import zmq

from paft import events
from paft.control import addresses, sockets, wire
from paft.control.server import Server
from paft.protocol import signals
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.coordinator.state import Send
from paft.protocol.messages import Dismiss
from paft.system import threads
from paft.timing import FINAL_PLAN_PATIENCE, TICK

log = logging.getLogger("paft")


class Embedded:
    def __init__(self, host: str, replicas: int) -> None:
        self._context = zmq.Context()
        self._router, self.address = sockets.listen(self._context, addresses.join(host, 0))
        self._server, self._replicas = Server(self._router, 1, ProtocolRecord()), replicas
        # One replica has nobody to hold up, and may well sit in a debugger.
        timeout = math.inf if replicas == 1 else None
        self._server.protocol.observe(signals.Configure(replicas, replicas, 1, timeout), 0.0)
        self._stop, self._settled = threading.Event(), threading.Event()
        self._thread = threads.start("paft-coordinator", self._run, self._dismiss_all)

    def close(self, *, finished: bool) -> None:
        if finished:
            self._settled.wait(FINAL_PLAN_PATIENCE)
        self._stop.set()
        self._thread.join()
        self._context.destroy(500)

    def _run(self) -> None:
        server, protocol = self._server, self._server.protocol
        while not self._stop.is_set():
            server.poll()
            for effect in protocol.advance(server.now):
                if isinstance(effect, Send):
                    server.order(effect)
                elif isinstance(effect, signals.Warned):
                    protocol.observe(signals.Preempt(), server.now)
                elif isinstance(effect, events.Finished) and effect.outcome == "preempted":
                    log.warning("preempted after step %d", effect.step)
                elif isinstance(effect, events.ReplicaLost):
                    protocol.fail(f"replica {effect.replica} is lost: {effect.cause.text}")
                elif isinstance(effect, events.Began) and effect.step:
                    log.info("resumed after step %d, from %s", effect.step, effect.source)
            for event in server.told:
                routine = isinstance(event, events.Saving) and event.kind == "durable"
                log.log(logging.INFO if routine else logging.WARNING, "%s", event.text)
            server.told.clear()
            if protocol.settled:
                self._settled.set()

    def _dismiss_all(self, error: threads.ThreadError) -> None:
        """The protocol cannot be trusted any more, so answer every member with the cause."""
        log.error("%s", error, exc_info=error.__cause__)
        dismissal, told = wire.encode(Dismiss(1, str(error))), set()
        while not self._stop.is_set():
            if self._router.poll(int(TICK * 1000)):
                sender = self._router.recv_multipart()[0]
                self._router.send_multipart([sender, dismissal])
                told.add(sender)
            if len(told) >= self._replicas:
                self._settled.set()
