"""Snapshots between hosts, as raw bytes over TCP. A server only reads, and needs no torch.

Both ends prove that they have the key, and sign every message with it. One such message is the
snapshot's header, which has the checksums of the bytes that follow. Nothing is encrypted.
"""

import hashlib
import hmac
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import BinaryIO, Self

import msgspec
import xxhash

from .. import timing
from ..errors import DamagedError
from ..state.layout import StateLayout
from ..store.format import MAX_MANIFEST_BYTES, Branch, Name, unseal
from .folder import BLOCK_BYTES, SnapshotFolder

_NUMBER = struct.Struct("!Q")
_NONCE_BYTES, _SIGNATURE_BYTES, _REQUEST_BYTES = 16, 32, 1024
_READ_BYTES = 512 << 10  # So much stays in the processor's cache while it is summed and written.
_LEAST_PIECE = 64 << 10


class _Request(msgspec.Struct, frozen=True):
    job: int
    rank: int
    name: Name | None  # None asks for the names.


class _Described(msgspec.Struct):
    """The part of a header that says which state it is of, and how large."""

    branch: Branch
    step: int
    layout: StateLayout


class _Line:
    """One connection. All that goes wrong with it is an `OSError`."""

    def __init__(self, connection: socket.socket, key: bytes, *, serves: bool) -> None:
        self.socket, self._serves = connection, serves
        # With Python's own timeout, every few packets would need the GIL.
        connection.setblocking(True)
        patience = struct.pack("ll", int(timing.NEIGHBOUR_SILENCE), 0)
        for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
            connection.setsockopt(socket.SOL_SOCKET, option, patience)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
        theirs = self.read(_NONCE_BYTES)
        self._key = hmac.digest(key, ours + theirs if serves else theirs + ours, "sha256")

    def send(self, body: bytes) -> None:
        size = _NUMBER.pack(len(body))
        parts = size, self._sign(size, self._serves), body, self._sign(body, self._serves)
        self.socket.sendall(b"".join(parts))

    def receive(self, most: int) -> bytes:
        (size,) = _NUMBER.unpack(self._read_signed(_NUMBER.size))
        if size > most:
            raise ConnectionError("it sent too long a message")
        return self._read_signed(size)

    def read(self, nbytes: int) -> bytes:
        self.fill(data := memoryview(bytearray(nbytes)))
        return data.tobytes()

    def fill(self, rest: memoryview) -> None:
        while rest:
            try:
                count = self.socket.recv_into(rest, len(rest), socket.MSG_WAITALL)
            except BlockingIOError:
                raise TimeoutError("it does not answer") from None
            if not count:
                raise ConnectionError("it closed the connection")
            rest = rest[count:]

    def _read_signed(self, nbytes: int) -> bytes:
        data, signature = self.read(nbytes), self.read(_SIGNATURE_BYTES)
        if not hmac.compare_digest(signature, self._sign(data, not self._serves)):
            raise ConnectionError("it does not have this job's secret")
        return data

    def _sign(self, data: bytes, by_server: bool) -> bytes:
        return hmac.digest(self._key + bytes([by_server]), data, "sha256")


def key_of(secret: str, launch: str) -> bytes:
    """Another job may have the same secret, and an address that this one used."""
    return hashlib.sha256(msgspec.json.encode(["paft snapshots", secret, launch])).digest()


def serve(
    connection: socket.socket, key: bytes, folders: Callable[[int, int], Sequence[SnapshotFolder]]
) -> None:
    """Answer one request. `folders` gives those of a job and a rank."""
    with connection, ExitStack() as stack, suppress(OSError, msgspec.DecodeError):
        line = _Line(connection, key, serves=True)
        request = msgspec.json.decode(line.receive(_REQUEST_BYTES), type=_Request)
        found = folders(request.job, request.rank)
        if request.name is None:
            line.send(msgspec.json.encode([n for each in found for n in each.names().values()]))
            return
        for folder in found:
            with suppress(DamagedError):
                header, file = folder.open(request.name, stack)
                break
        else:
            line.send(b"")
            return
        line.send(header)
        sent = 0
        while True:  # Until the other end hangs up, as the kernel reads the buffer until then.
            end = sent + _NUMBER.unpack(line.read(_NUMBER.size))[0]
            while sent < end:
                if not (count := os.sendfile(connection.fileno(), file.fileno(), sent, end - sent)):
                    return
                sent += count


class Download:
    """One request to another host. Raises `OSError` if that fails, or `DamagedError`."""

    def __init__(self, address: tuple[str, int], key: bytes, job: int, rank: int) -> None:
        self._address, self._key, self._job, self._rank = address, key, job, rank
        self._socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        self._cancelled = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def cancel(self) -> None:
        """From any thread."""
        self._cancelled = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def names(self) -> list[Name]:
        return msgspec.json.decode(self._ask(None)[1], type=list[Name])

    def into(self, file: BinaryIO, name: Name, grow: Callable[[int], None]) -> bytes:
        """Write the snapshot to the file, check it, and return its header.

        `grow` is given the size before the file is made larger, and may refuse by raising.
        """
        line, header = self._ask(name)
        if not header:
            raise DamagedError("it is no longer there")
        described, expected = unseal(header, tuple[_Described, list[str]])
        if Name.of(described.branch, described.step) != name:
            raise DamagedError("it is of another step or branch than its name says")
        if os.fstat(file.fileno()).st_size <= (nbytes := described.layout.addresses[-1]):
            grow(nbytes)
            os.posix_fallocate(file.fileno(), 0, nbytes + 1)
        found, hasher, at = [], xxhash.xxh3_128(), 0
        for data in self._stream(line, nbytes):
            hasher.update(data)
            at += os.pwrite(file.fileno(), data, at)
            if at % BLOCK_BYTES == 0 or at == nbytes:
                found.append(hasher.hexdigest())
                hasher.reset()
        if found != expected:
            raise DamagedError("it does not match its checksum")
        return header

    def _ask(self, name: Name | None) -> tuple[_Line, bytes]:
        self._socket.settimeout(timing.NEIGHBOUR_CONNECT)
        began = time.monotonic()
        self._socket.connect(self._address)
        self._round_trip = time.monotonic() - began
        if self._cancelled:
            raise ConnectionError("the request was cancelled")
        line = _Line(self._socket, self._key, serves=False)
        line.send(msgspec.json.encode(_Request(self._job, self._rank, name)))
        return line, line.receive(MAX_MANIFEST_BYTES)

    def _stream(self, line: _Line, nbytes: int) -> Iterator[memoryview]:
        """Ask for one piece at a time, each of which the link carries in a moment.

        A free stream would fill the link's queue, and training and heartbeats would wait in it.
        """
        buffer, piece, at = memoryview(bytearray(_READ_BYTES)), _LEAST_PIECE, 0
        moment = max(timing.NEIGHBOUR_PIECE, 8 * self._round_trip)
        while at < nbytes:
            began, end = time.monotonic(), min(at + piece, nbytes)
            line.socket.sendall(_NUMBER.pack(end - at))
            while at < end:
                line.fill(data := buffer[: min(end - at, _READ_BYTES - at % _READ_BYTES)])
                yield data
                at += len(data)
            fits = int(piece * moment / max(time.monotonic() - began, 1e-6))
            piece = max(_LEAST_PIECE, piece // 2, min(fits, 4 * piece))
