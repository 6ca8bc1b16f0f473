"""The stall when three hosts lose the one that runs the coordinator, with and without etcd.

A host is a launcher on loopback and every process under it. It is lost by SIGSTOP, for good: as
after a power cut, nothing more is heard from it, and no connection is reset.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from paft.control import addresses
from paft.control.store import EtcdJob, open_store
from scripts.benchmarks.contenders import HERE, PATIENCE, POLL, ROOT, Run
from scripts.benchmarks.figures import row
from scripts.benchmarks.stamps import Work

WORK = Work(width=256, layers=5, samples=16, pause=0.025)
TARGET = 5.0
ETCD = shutil.which("etcd") or shutil.which("etcd", path=ROOT / ".servers" / "bin")


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


@contextmanager
def started(folder: Path, *words: object) -> Iterator[psutil.Popen]:
    variables = {
        "BENCH_WORK": json.dumps(WORK._asdict()),
        "BENCH_FOLDER": str(folder),
        "PYTHONPATH": str(ROOT),
        "CUDA_VISIBLE_DEVICES": "",  # so that each host has one slot
        "PAFT_SECRET": "",  # so that everything stays on loopback
    }
    with (folder / "output").open("ab") as output:
        process = psutil.Popen(
            list(map(str, words)),
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            everyone = family(process)
            process.kill()
            for member in everyone[1:]:  # a fork server ends its workers, and frees their memory
                with suppress(psutil.NoSuchProcess):
                    member.resume()
        process.wait()


def free_address(stack: ExitStack) -> str:
    holder = stack.enter_context(addresses.reserve_port(addresses.LOOPBACK))
    return addresses.join(*holder.getsockname())


def start_etcd(folder: Path, stack: ExitStack) -> str:
    clients, peers = (f"http://{free_address(stack)}" for _ in range(2))
    flags = [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    flags += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
    stack.enter_context(started(folder, ETCD, *flags, f"--initial-cluster=default={peers}"))
    return clients


def await_coordinator(run: Path | EtcdJob) -> None:
    store, deadline = open_store(run), time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(OSError):
            if store.look().claim.epoch:
                return
        time.sleep(POLL)
    sys.exit(f"Host 0 has not claimed {store.name}.")


def lose_host_0(with_etcd: bool, chance: random.Random) -> float:
    """What the survivors' longest step took beyond an ordinary one."""
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="paft-bench-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(temporary))
        (folder / "stamps").touch()
        place = start_etcd(folder, stack) if with_etcd else free_address(stack)

        def launch(host: int) -> psutil.Popen:
            flags = [f"--address={place}", f"--host={host}", "--run-dir=run"]
            if with_etcd:
                flags = [f"--etcd={place}", "--job=bench", f"--run-dir=run{host}"]
            words = sys.executable, "-m", "paft", "run", "--hosts=3", *flags, HERE / "with_paft.py"
            return stack.enter_context(started(folder, *words))

        first = launch(0)
        await_coordinator(EtcdJob((place,), "bench") if with_etcd else folder / "run")
        launch(1)
        run = Run("paft", WORK, folder, launch(2))
        run.train(10)
        step = median(after.time - before.time for before, after in pairwise(run.train(8)))
        time.sleep(chance.uniform(0, 1))  # anywhere between two renewals of the lease
        lost = family(first)
        for process in lost:
            process.send_signal(signal.SIGSTOP)
        moment, pids = time.monotonic(), {process.pid for process in lost}
        survivor = next(n for n in range(WORK.replicas) if not run.pids(n) & pids)
        run.wait(lambda: run.of(survivor, moment)[5:])
        pairs = list(pairwise(run.of(survivor)))
        if any((after.pid, after.step) != (before.pid, before.step + 1) for before, after in pairs):
            sys.exit("A survivor was restarted, or has redone a step.")
        return max(b.time - a.time for a, b in pairs if b.time > moment) - step


def failover(rounds: int) -> None:
    print("3 hosts lose host 0 and its coordinator; no step is redone")
    chance = random.Random(0)
    stalls = [lose_host_0(False, chance) for _ in range(rounds)]
    row("through the run directory: stall, seconds", stalls, TARGET)
    if not ETCD:
        print("  through etcd: left out, as there is no etcd; scripts/test --cluster installs one")
        return
    row("through etcd: stall, seconds", [lose_host_0(True, chance) for _ in range(rounds)], TARGET)
