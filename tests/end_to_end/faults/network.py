"""Test hosts on a switch of their own, which nothing else can reach.

Each has its own network, name, processes, /etc/hosts, /dev/shm and disk.
"""

import ctypes
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

TOOLS = ("unshare", "nsenter", "ip", "nft")
CHAIN = "add table inet cuts; add chain inet cuts in { type filter hook input priority 0; }"
_NAMED = 32  # hosts
_SET_UP = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/disk" "$3"
mount -t tmpfs -o size=256m shm /dev/shm
"""


class Namespaces:
    """They last as long as the process that holds them, and so no longer than the test."""

    def __init__(self, set_up="", *arguments):
        spaces = "--net", "--uts", "--mount", "--pid"
        words = ["unshare", *spaces, "--mount-proc", "--kill-child", "sh", "-ec"]
        self._holder = subprocess.Popen(
            [*words, f"{set_up}\necho; cat; exit", "sh", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "test hosts need root, to make namespaces"
        (self._init,) = psutil.Process(self._holder.pid).children()
        self.pid = self._init.pid
        self.prefix = ["nsenter", f"--target={self.pid}", *spaces]
        self.network_prefix = self.prefix[:3]  # the processes keep the numbers that we see
        self._inside = ThreadPoolExecutor(1, initializer=self._enter)

    def ip(self, *lines):
        words = [*self.network_prefix, "ip", "-batch", "-"]
        subprocess.run(words, input="\n".join(lines) + "\n", text=True, check=True)

    def nft(self, script):
        subprocess.run([*self.network_prefix, "nft", script], check=True)

    def call(self, function, *arguments):
        """On a thread that is in this network."""
        return self._inside.submit(function, *arguments).result()

    def close(self):
        """Every process inside is killed with the first."""
        self._inside.shutdown()
        if self._holder.returncode is None:
            self._holder.communicate()

    def _enter(self):
        with _network_of(self.pid).open() as space:
            assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0


class Host(Namespaces):
    def __init__(self, network, number):
        self.number, self.name, self.address = number, f"node{number}", network.address(number)
        self._network, self._folder = network, network.folder / self.name
        self.disk = self._folder / "disk"  # it sees this as `network.local`
        self.disk.mkdir(parents=True)
        self.resolve()
        super().__init__(_SET_UP, self.name, self._folder, network.local)
        network.switch.ip(
            f"link add name port{number} type veth peer name eth0 netns {self.pid}",
            f"link set dev port{number} master switch up",
        )
        subnet = "64 dev eth0 nodad" if network.ipv6 else "24 dev eth0"
        self.ip(f"address add {self.address}/{subnet}", "link set eth0 up", "link set lo up")
        self.nft(CHAIN)

    def resolve(self, names=()):
        """From now on it knows these names too. One with no address is unknown."""
        known = {f"node{number}": self._network.address(number) for number in range(_NAMED)}
        known |= {"localhost": "127.0.0.1", **dict(names)}
        lines = (f"{address} {name}\n" for name, address in known.items() if address)
        (self._folder / "hosts").write_text("".join(lines))

    def signal(self, number):
        """To every process in it.

        An `nsenter` stops itself whenever it finds its child stopped, so it is only resumed, last.
        """
        ours = _network_of(self.pid).readlink()
        for process in reversed(psutil.Process().children(recursive=True)):
            with suppress(OSError, psutil.Error):
                holds = process.pid in (self.pid, self._holder.pid)
                spared = holds or (process.name() == "nsenter" and number != signal.SIGCONT)
                if _network_of(process.pid).readlink() == ours and not spared:
                    process.send_signal(number)

    def plug(self, state):
        self._network.switch.ip(f"link set dev port{self.number} {state}")

    def lose(self):
        """As in a power cut: nothing more is heard from it."""
        self.plug("down")
        self.close()

    def close(self):
        if self._holder.returncode is None:
            self.signal(signal.SIGCONT)  # a stopped `nsenter` would never reap its child
        super().close()


class Network:
    def __init__(self, folder, hosts=0, *, ipv6=False):
        missing = [tool for tool in TOOLS if not shutil.which(tool)]
        assert not missing, f"test hosts need {', '.join(missing)}: run scripts/test --cluster"
        self.folder, self.local, self.ipv6 = folder / "hosts", folder / "local", ipv6
        self.local.mkdir()
        self.switch, self.hosts = Namespaces(), []
        self.switch.ip("link add name switch type bridge", "link set dev switch up")
        for _ in range(hosts):
            self.add()

    def add(self):
        self.hosts.append(Host(self, len(self.hosts)))
        return self.hosts[-1]

    def address(self, number):
        return f"2001:db8:1::{number + 1}" if self.ipv6 else f"192.0.2.{number + 1}"

    def cut(self, one, *others):
        """Drop their packets to each other without a word, as a broken link does."""
        for other in others:
            for here, there in (one, other), (other, one):
                self.hosts[here].nft(f"add rule inet cuts in ip saddr {self.address(there)} drop")

    def mend(self):
        for host in self.hosts:
            host.nft("flush chain inet cuts in")

    def close(self):
        for each in (*self.hosts, self.switch):
            each.close()


def _network_of(pid):
    return Path(f"/proc/{pid}/ns/net")
