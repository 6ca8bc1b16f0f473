"""Times a checkpoint of a job of 4 replicas, each behind a link of its own, and of a job of 1.

Each replica has a launcher, as a host would. The time is that of the log's `durable` events, for
deltas. In a last save the lead replica is killed while it writes, and that step must be stored.
"""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from paft import events
from paft.checkpoint.store import catalog, chunks
from paft.checkpoint.store.storage import Storage
from scripts.benchmarks.contenders import ROOT
from scripts.benchmarks.figures import over_median, row

JOB = Path(__file__).with_name("shared_writing_job.py")
EVERY = 4  # as in the job
BYTES_A_SECOND = 10e6  # Slow enough that the links, and not the cores that all share, set the time.
PATIENCE = 600


def durable_seconds(folder: Path, replicas: int, rounds: int, rate: float) -> list[float]:
    run_dir, stored, last = folder / "run", folder / "checkpoints", EVERY * (rounds + 2)
    processes: list[subprocess.Popen[bytes]] = []
    environment = {**os.environ, "PAFT_SECRET": secrets.token_hex(), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(ROOT)

    def start(*words: object) -> None:
        command = [sys.executable, "-m", "paft", *map(str, words)]
        processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))

    def until(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline or any(each.poll() for each in processes):
                sys.exit((folder / "output").read_text())
            time.sleep(0.2)

    def seconds() -> dict[int, float]:
        log = events.read(run_dir) if (run_dir / "events.jsonl").exists() else []
        saves = (event for event in log if isinstance(event, events.Saving))
        return {save.step: save.seconds for save in saves if save.kind == "durable"}

    with (folder / "output").open("w") as output, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        try:
            start("coordinator", run_dir, "--address", address)
            for host in range(replicas):
                flags = "--hosts", replicas, "--host", host, "--coordinator", address
                start("run", "--run-dir", run_dir, *flags, JOB, stored, last + 3, rate)
            for step in range(EVERY, last, EVERY):
                until(lambda: step in seconds())  # noqa: B023
                (stored / f"go-{step + 2}").touch()
            if replicas > 1:
                until(lambda: list(stored.glob(f"data/step-{last:09d}*/*")))
                _worker_of(processes[1]).kill()
                assert last not in seconds(), "the lead replica was killed too late"
            (stored / f"go-{last + 2}").touch()
            until(lambda: all(each.poll() == 0 for each in processes))
            chunks.verify(storage := Storage(stored), catalog.find(storage, last))
            return [seconds()[step] for step in range(2 * EVERY, last, EVERY)]
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _worker_of(launcher: subprocess.Popen[bytes]) -> psutil.Process:
    family = psutil.Process(launcher.pid).children(recursive=True)
    worker = next(each for each in family if "paft.checkpoint.service" in each.cmdline()).parent()
    assert worker
    return worker


def durable(rounds: int, rate: float = BYTES_A_SECOND) -> None:
    print(f"Until a checkpoint is durable, with {rate / 1e6:g} MB/s for each replica")
    seconds = {}
    for replicas in 1, 4:
        with tempfile.TemporaryDirectory() as folder:
            seconds[replicas] = durable_seconds(Path(folder), replicas, rounds, rate)
        row(f"{replicas} writing, in seconds", seconds[replicas])
    row("4 replicas / 1", over_median(seconds[4], seconds[1]), 0.35)
    print("  The lead replica was killed while it wrote, and that step was stored whole.")
