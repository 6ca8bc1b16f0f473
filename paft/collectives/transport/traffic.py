"""Whether a group's data moves, even while one message takes minutes."""

import ctypes
import os
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from paft.collectives.transport.interface import Transport

Endpoint = tuple[str, int]
Traffic = Literal["still", "moving", "crawling"]  # the last: one exchange is taking long

# Through libc, since a Python socket around another's descriptor may change its mode or close it.
_LIBC = ctypes.PyDLL(None)  # it keeps the GIL, which a busy thread would be slow to give back
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received, in Linux's struct tcp_info


class Gauge:
    """Each look compares with the one before. It costs nothing while exchanges keep ending."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._exchanges = self._streak = 0
        self._received: int | None = None

    def look(self, *, busy: bool) -> Traffic:
        before, self._exchanges = self._exchanges, self._transport.exchanges
        if self._exchanges != before or not busy:
            self._received, self._streak = None, 0
            return "still" if self._exchanges == before else "moving"
        last, self._received = self._received, self._transport.received()
        self._streak = self._streak + 1 if last not in (None, self._received) else 0
        # Bytes at a single look may be those of a peer that was late.
        return "crawling" if self._streak > 1 else "moving" if self._streak else "still"


def connections(listeners: Collection[Endpoint]) -> list[int]:
    """This process's descriptors that are connected to one of the listeners, or through it."""
    found = []
    with suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
            near, far = (_end(name, descriptor) for name in ("getsockname", "getpeername"))
            if far and (near in listeners or far in listeners):
                found.append(descriptor)
    return found


def bytes_received(descriptor: int) -> int:
    info = ctypes.create_string_buffer(_BYTES_RECEIVED.size)
    size = ctypes.c_uint32(len(info))
    _LIBC.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return int(_BYTES_RECEIVED.unpack(info.raw)[0])


def endpoint(sockaddr: bytes) -> Endpoint | None:
    (family,), (port,) = struct.unpack_from("H", sockaddr), struct.unpack_from("!2xH", sockaddr)
    if family == socket.AF_INET6:
        return socket.inet_ntop(socket.AF_INET6, sockaddr[8:24]), port
    if family == socket.AF_INET:
        return socket.inet_ntop(socket.AF_INET, sockaddr[4:8]), port
    return None


def _end(call: str, descriptor: int) -> Endpoint | None:
    sockaddr = ctypes.create_string_buffer(128)
    size = ctypes.c_uint32(len(sockaddr))
    failed = getattr(_LIBC, call)(descriptor, sockaddr, ctypes.byref(size))
    return None if failed else endpoint(sockaddr.raw)
