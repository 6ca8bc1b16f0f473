"""Tests whether this host can open a connection to others, and lets them try the same."""

import contextlib
import socket
from functools import partial

from paft.control.sockets import split_address
from paft.fleet.messages import Probe
from paft.launch.loop import Loop

PATIENCE = 1.5  # seconds; enough for one lost packet to be sent again


class Prober:
    def __init__(self, address: str, loop: Loop) -> None:
        self._loop = loop
        self._listener = socket.create_server((address, 0), backlog=1024)
        self._listener.setblocking(False)
        loop.watch(self._listener.fileno(), self._accept)
        self.address = f"{address}:{self._listener.getsockname()[1]}"
        self._failed: dict[int, list[int]] = {}  # hosts, by probe
        self._open: dict[int, dict[int, socket.socket]] = {}  # by probe and host
        self.changed = False

    @property
    def results(self) -> dict[int, tuple[int, ...]]:
        return {n: tuple(hosts) for n, hosts in self._failed.items() if not self._open[n]}

    def match(self, probes: tuple[Probe, ...]) -> None:
        for number in self.results.keys() - {probe.id for probe in probes}:
            del self._failed[number], self._open[number]
        for probe in probes:
            if probe.id not in self._open:
                self._failed[probe.id], self._open[probe.id] = [], {}
                for host, address in probe.targets.items():
                    self._knock(probe.id, host, address)

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.accept()[0].close()

    def _knock(self, probe: int, host: int, address: str) -> None:
        try:
            door = self._open[probe][host] = socket.socket()
        except OSError:  # this process is short of descriptors, which says nothing of the link
            return
        door.setblocking(False)
        door.connect_ex(split_address(address))
        settle = partial(self._settle, probe, host)
        self._loop.watch(door.fileno(), settle, write=True)
        self._loop.later(PATIENCE, settle)

    def _settle(self, probe: int, host: int) -> None:
        if door := self._open.get(probe, {}).pop(host, None):
            self._loop.forget(door.fileno())
            with door:
                try:
                    door.getpeername()
                except OSError:
                    self._failed[probe].append(host)
            self.changed |= not self._open[probe]
