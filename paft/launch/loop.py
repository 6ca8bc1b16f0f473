"""The launcher's event loop: descriptors and timers."""

import heapq
import itertools
import select
from collections.abc import Callable

import zmq

from paft.control.clock import TICK, Clock
from paft.control.sockets import Socket


class Loop(Clock):
    def __init__(self) -> None:
        super().__init__()
        self._epoll = select.epoll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def watch(self, descriptor: int, handler: Callable[[], object], write: bool = False) -> None:
        """The handler may also be called when there is nothing for it to do."""
        self._epoll.register(descriptor, select.EPOLLOUT if write else select.EPOLLIN)
        self._handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), action))

    def turn(self, socket: Socket, timeout: float = TICK) -> None:
        """Wait for a descriptor, or for a message on ``socket``, and run what is due."""
        zmq.zmq_poll(
            [(socket, zmq.POLLIN), (self._epoll.fileno(), zmq.POLLIN)], int(timeout * 1000)
        )
        self.tick()
        for descriptor, _ in self._epoll.poll(0):
            if handler := self._handlers.get(descriptor):
                handler()
        while self._timers and self._timers[0][0] <= self.now:
            heapq.heappop(self._timers)[2]()

    def close(self) -> None:
        self._epoll.close()
