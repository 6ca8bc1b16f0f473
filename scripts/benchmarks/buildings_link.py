"""Runs two commands, each in a building of its own, and carries the frames between the two.

Its arguments: bits a second, seconds of delay, and the two commands for a shell. A building is a
network namespace whose only way out is a tap device, on which tc's tbf limits the rate. The delay
is added here, as not every kernel has netem.
"""

import ctypes
import fcntl
import os
import secrets
import select
import signal
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

ADDRESSES = "192.0.2.1", "192.0.2.2"
DEVICE, MTU = "link0", 9000
_CLONE_NEWNET, _TUNSETIFF, _TAP_WITHOUT_HEADER = 0x40000000, 0x400454CA, 0x1002


def crossed(pid: int) -> int:
    """The bytes that the interface of this program has sent and received, with all headers."""
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    (counts,) = (line.split(":")[1].split() for line in lines if f"{DEVICE}:" in line)
    return int(counts[0]) + int(counts[8])


def enter_building(address: str, rate: int) -> int:
    """Move this process to a new namespace, and return the far side of its interface."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), _TAP_WITHOUT_HEADER))
    for command in (
        "ip link set lo up",
        f"ip address add {address}/24 dev {DEVICE}",
        f"ip link set {DEVICE} mtu {MTU} addrgenmode none up",
        f"tc qdisc add dev {DEVICE} root tbf rate {rate}bit burst 128kb latency 200ms",
    ):
        subprocess.run(command.split(), check=True)
    return tap


def carry(taps: list[int], delay: float, running: list[subprocess.Popen[bytes]]) -> None:
    under_way: deque[tuple[float, int, bytes]] = deque()
    other = dict(zip(taps, reversed(taps), strict=True))
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else 0.2
        ready = select.select(taps, [], [], wait)[0]
        for tap in ready:
            with suppress(BlockingIOError):
                while True:
                    under_way.append((time.monotonic() + delay, other[tap], os.read(tap, 2 * MTU)))
        if not under_way and all(process.poll() is not None for process in running):
            return
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(*under_way.popleft()[1:])


def main() -> None:
    rate, delay, *commands = sys.argv[1:]
    os.environ |= {"GLOO_SOCKET_IFNAME": DEVICE, "PAFT_SECRET": secrets.token_hex()}
    taps, running = [], []
    for address, command in zip(ADDRESSES, commands, strict=True):
        taps.append(enter_building(address, int(rate)))
        variables = os.environ | {"BENCH_ADDRESS": address}
        running.append(subprocess.Popen(["sh", "-c", command], env=variables))

    def interrupt(*_: object) -> None:
        for each in running:
            each.send_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, interrupt)
    carry(taps, float(delay), running)


if __name__ == "__main__":
    main()
