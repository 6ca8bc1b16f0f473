"""Starts a contender in a network of its own, reads its stamps, and ends it."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from scripts.benchmarks.stamps import Stamp, Work

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEERS = ROOT / ".venv-peers" / "bin"
PATIENCE = 180.0  # seconds; torchft's default timeouts are 60
POLL = 0.02

# torchft and torchrun listen on every interface, so loopback is the only one that they get.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "-"]
TUNED_LIGHTHOUSE = ["--heartbeat_timeout_ms=200", "--join_timeout_ms=2000", "--quorum_tick_ms=10"]
# What paft does for itself: glibc keeps the memory of freed gradients.
TUNED_MALLOC = [
    f"MALLOC_MMAP_THRESHOLD_={32 << 20}",
    f"MALLOC_TRIM_THRESHOLD_={1 << 30}",
]


def paft_command(work: Work, *arguments: str) -> list[str]:
    flags = [f"--replicas={work.replicas}", f"--replica-size={work.ranks}"]
    return [sys.executable, "-m", "paft", "run", *flags, str(HERE / "with_paft.py"), *arguments]


def _torchrun(work: Work, script: str = "with_torchrun.py") -> list[str]:
    flags = [f"--nproc-per-node={work.replicas * work.ranks}", "--max-restarts=1000"]
    return [str(PEERS / "torchrun"), *flags, str(HERE / script)]


def _torchft(work: Work, tuned: bool) -> list[str]:
    """A shell restarts a replica at once, which is quicker than any scheduler."""
    lighthouse = [str(PEERS / "torchft_lighthouse"), "--min_replicas=1", *TUNED_LIGHTHOUSE * tuned]
    worker = shlex.join([str(PEERS / "python"), str(HERE / "with_torchft.py")])
    loops = [f"while :; do {worker} {n} {'tuned' * tuned}; done &" for n in range(work.replicas)]
    return ["sh", "-c", " ".join([*loops, shlex.join(lighthouse)])]


_OWN_TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]  # the peers lack transformers
_TRAINER = str(HERE / "with_trainer.py")
COMMANDS: dict[str, Callable[[Work], list[str]]] = {
    "paft": paft_command,
    "paft exact": lambda work: paft_command(work, "exact"),
    "paft, no snapshots": lambda work: paft_command(work, "snapshot_every=0"),
    "DDP": _torchrun,
    "DDP tuned": lambda work: ["env", *TUNED_MALLOC, *_torchrun(work), "views"],
    "HSDP": _torchrun,
    "torchrun + DCP": _torchrun,
    "torchft": lambda work: _torchft(work, tuned=False),
    "torchft tuned": lambda work: _torchft(work, tuned=True),
    "Trainer + DDP": lambda work: [
        *_OWN_TORCHRUN,
        f"--nproc-per-node={work.replicas}",
        _TRAINER,
        "-",
    ],
    "paft's Trainer": lambda work: [*paft_command(work)[:-1], _TRAINER, "paft"],
    "DDP, DataLoader": lambda work: _torchrun(work, "with_table.py"),
    "paft, Batches": lambda work: [*paft_command(work)[:-1], str(HERE / "with_table.py"), "paft"],
    "bare send": lambda work: _torchrun(work, "bare_send.py"),
}


class Run:
    def __init__(self, name: str, work: Work, folder: Path, process: psutil.Popen) -> None:
        self.work, self.folder, self.pid = work, folder, process.pid
        self.stamps: list[Stamp] = []
        self._name, self._process = name, process
        self._read = 0
        self._frozen: list[psutil.Process] = []

    def of(self, replica: int, since: float = 0.0) -> list[Stamp]:
        """One stamp a step."""
        own = [stamp for stamp in self.stamps if stamp.replica == replica and stamp.time >= since]
        return own[:: self.work.ranks]

    def pids(self, replica: int) -> set[int]:
        own = [stamp for stamp in self.stamps if stamp.replica == replica]
        return {stamp.pid for stamp in own[-self.work.ranks :]}

    def wait(self, find: Callable[[], list[Stamp]]) -> Stamp:
        """The first stamp that `find` gives, once it gives any."""
        deadline = time.monotonic() + PATIENCE
        while not (found := find()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                output = (self.folder / "output").read_text(errors="replace")
                sys.exit(f"{output[-6000:]}\n{self._name} has ended or stands still; see above.")
            time.sleep(POLL)
            with (self.folder / "stamps").open("rb") as file:
                file.seek(self._read)
                whole = [line for line in file if line.endswith(b"\n")]
            self._read += sum(map(len, whole))
            self.stamps += [Stamp(*json.loads(line)) for line in whole]
        return found[0]

    def train(self, steps: int) -> list[Stamp]:
        """Wait until every replica has taken more steps. Gives replica 0's stamps from now on."""
        start = time.monotonic()
        replicas = range(self.work.replicas)
        self.wait(lambda: min((self.of(n, start) for n in replicas), key=len)[steps - 1 :])
        return self.of(0, start)

    def freeze(self) -> None:
        """Parents first, so that none sees a child stopped."""
        self._frozen = [self._process, *self._process.children(recursive=True)]
        for process in self._frozen:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self) -> None:
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def kill(self, *replicas: int) -> float:
        pids = {pid for replica in replicas for pid in self.pids(replica)}
        victims = [each for each in self._process.children(recursive=True) if each.pid in pids]
        now = time.monotonic()
        for victim in victims:
            with suppress(psutil.NoSuchProcess):  # torchrun may have ended it for its peer's death
                victim.kill()
        return now


@contextmanager
def running(name: str, work: Work, command: list[str] | None = None) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="paft-bench-") as temporary:
        folder = Path(temporary)
        (folder / "stamps").touch()
        for replica in range(work.replicas) if work.stepped else ():
            os.mkfifo(folder / f"pipe{replica}")
        variables = {
            "BENCH_WORK": json.dumps(work._asdict()),
            "BENCH_FOLDER": temporary,
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with (folder / "output").open("wb") as output:
            process = psutil.Popen(
                [*ISOLATED, *(command or COMMANDS[name](work))],
                cwd=folder,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield Run(name, work, folder, process)
        finally:
            if process.poll() is None:
                _end(process, gently=name.startswith("paft"))


def _end(process: psutil.Popen, gently: bool) -> None:
    family = [process, *process.children(recursive=True)]
    if gently:  # so that it frees its shared memory
        for seconds in 0.2, 10:  # the second Ctrl-C does not wait for a checkpoint
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGINT)
            psutil.wait_procs([process], timeout=seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs([process], timeout=10)
