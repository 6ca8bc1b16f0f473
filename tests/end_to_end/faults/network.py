"""Hosts as network namespaces on a switch of their own, which nothing else can reach."""

import shutil
import subprocess

TOOLS = ("unshare", "nsenter", "ip", "nft")
CHAIN = "add table inet cuts; add chain inet cuts in { type filter hook input priority 0; }"


def obstacle():
    """Why no network can be made here, or None."""
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        return f"partitions need {', '.join(missing)} (util-linux, iproute2, nftables)"
    trial = subprocess.run(["unshare", "--net", "nft", CHAIN], capture_output=True, text=True)
    if trial.returncode:
        return f"partitions need the right to make network namespaces: {trial.stderr.strip()}"
    return None


class Namespace:
    """It lasts as long as the process that holds it, and so no longer than the test."""

    def __init__(self):
        words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self.holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "unshare failed"
        self.prefix = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]

    def ip(self, *lines):
        script = "\n".join(lines) + "\n"
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input=script, text=True, check=True)

    def nft(self, script):
        subprocess.run([*self.prefix, "nft", script], check=True)


class Network:
    def __init__(self, hosts):
        self._switch = Namespace()
        self._switch.ip("link add name switch type bridge", "link set dev switch up")
        self.hosts = [Namespace() for _ in range(hosts)]
        for number, host in enumerate(self.hosts):
            self._switch.ip(
                f"link add name port{number} type veth peer name eth0 netns {host.holder.pid}",
                f"link set dev port{number} master switch up",
            )
            host.ip(
                f"address add {self.address(number)}/24 dev eth0",
                "link set dev eth0 up",
                "link set dev lo up",
            )
            host.nft(CHAIN)

    @staticmethod
    def address(number):
        return f"192.0.2.{number + 1}"

    def cut(self, one, *others):
        """Drop their packets to each other without a word, as a broken link does."""
        for other in others:
            for here, there in (one, other), (other, one):
                self.hosts[here].nft(f"add rule inet cuts in ip saddr {self.address(there)} drop")

    def mend(self):
        for host in self.hosts:
            host.nft("flush chain inet cuts in")

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.holder.communicate()
