"""ZeroMQ sockets for control messages: loopback alone, or encrypted under a shared secret."""

import hashlib
import ipaddress
import os
import socket
from contextlib import suppress

import zmq
from zmq.utils import z85

SECRET_VARIABLE = "PAFT_SECRET"
MAX_MESSAGE_BYTES = 64 << 20

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


class AddressError(ValueError):
    """An address cannot be used as it is."""


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise AddressError(f"{address!r} is not of the form HOST:PORT, such as node0:29600")
    return host, int(port)


def resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except OSError as error:
        raise AddressError(f"cannot find the host {host!r}: {error}") from None


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolve(host)).is_loopback


def address_towards(host: str) -> str:
    """This machine's address on the route to ``host``. No packet is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((resolve(host), 9))
        return str(probe.getsockname()[0])


def listen(context: Context, address: str) -> tuple[Socket, str]:
    """A ROUTER bound to ``HOST:PORT``, and its address. Port 0 takes a free one."""
    host, port = split_address(address)
    key = _key(host)
    router = _socket(context, zmq.ROUTER)
    router.router_handover = True
    router.backlog = 4096
    if key:
        router.curve_secretkey = key
        router.curve_server = True
    try:
        router.bind(f"tcp://{resolve(host)}:{port or '*'}")
    except zmq.ZMQError as error:
        router.close()
        raise AddressError(f"cannot listen on {address}: {error.strerror}") from None
    return router, f"{host}:{split_address(router.get_string(zmq.LAST_ENDPOINT))[1]}"


def connect(context: Context, addresses: str, identity: str, *, queue: bool = False) -> Socket:
    """A DEALER to whichever of the comma-separated addresses answers; it reconnects by itself.

    Without ``queue`` it keeps nothing across a disconnection, not even what it has received and
    not yet been asked for, so both ends must repeat their state.
    """
    places = [split_address(address) for address in addresses.split(",")]
    keys = [_key(host) for host, _ in places]
    dealer = _socket(context, zmq.DEALER)
    dealer.identity = identity.encode()
    dealer.reconnect_ivl = 20
    dealer.reconnect_ivl_max = 200
    dealer.connect_timeout = 1000
    if not queue:
        dealer.immediate = True
        # Beats come from ZeroMQ's own thread. They end a connection whose far end has vanished.
        dealer.heartbeat_ivl = 1000
        dealer.heartbeat_timeout = 5000
    if keys[0]:
        dealer.curve_serverkey = zmq.curve_public(keys[0])
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
    for host, port in places:
        dealer.connect(f"tcp://{host}:{port}")
    return dealer


def offer(dealer: Socket, data: bytes) -> bool:
    """Send if connected, and say whether it was."""
    try:
        dealer.send(data, zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


def drain(source: Socket) -> list[list[bytes]]:
    """The messages that have come."""
    messages = []
    with suppress(zmq.Again):
        while True:
            messages.append(source.recv_multipart(zmq.NOBLOCK))
    return messages


def _socket(context: Context, kind: int) -> Socket:
    made = context.socket(kind)
    made.linger = 0
    made.sndhwm = made.rcvhwm = 100_000
    made.maxmsgsize = MAX_MESSAGE_BYTES
    return made


def _key(host: str) -> bytes | None:
    # CurveZMQ answers only a client that knows the server's key, and that follows from the secret.
    if secret := os.environ.get(SECRET_VARIABLE, "").strip():
        return bytes(z85.encode(hashlib.sha256(b"paft control " + secret.encode()).digest()))
    if not is_loopback(host):
        raise AddressError(
            f"{host} is not a loopback address, so control messages need a shared secret: set "
            f"{SECRET_VARIABLE} to the same long random text on every host"
        )
    return None
