"""What copies of snapshots cost one sharded replica, and what they save when a host is lost.

The replica has two FSDP2 ranks, whose steps sleep. A host is a launcher on loopback, and a third is
the spare. The same ranks under one launcher, which copies nothing, are the baseline. A host is lost
by SIGSTOP, for good, so nothing more is heard from it.

torchrun saves with DCP every 100 steps, and loses a rank halfway between two saves. It gets the
better of the comparison: it hears of the death at once, and keeps its host.
"""

import argparse
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from scripts.benchmarks import contenders
from scripts.benchmarks.contenders import Run
from scripts.benchmarks.figures import row
from scripts.benchmarks.stamps import Stamp, Work

JOB = contenders.HERE / "lost_host_job.py"
WORK = Work(width=0, layers=0, samples=0, replicas=1, ranks=2)
WARM_UP = 6  # steps, in which buffers are made


@contextmanager
def on_hosts(hosts: int, script: list[str]) -> Iterator[tuple[Run, list[Path]]]:
    """A run that has warmed up, and its launchers' folders in shared memory."""
    start = [sys.executable, "-m", "paft", "run", "--run-dir=run", "--replica-size=2", "--spares=1"]
    several = [f"--hosts={hosts}", "--address=127.0.0.1:29600"]
    flags = [[*several, f"--host={host}"] for host in range(hosts)] if hosts > 1 else [[]]
    lines = [f"{shlex.join([*start, *each, *script])} &" for each in flags]
    folders: list[Path] = []
    try:
        with contenders.running("hosts", WORK, ["sh", "-c", " ".join([*lines, "wait"])]) as run:
            run.train(WARM_UP)
            pids = [launcher.pid for launcher in psutil.Process(run.pid).children()]
            folders = [at for pid in pids for at in Path("/dev/shm").glob(f"paft-launcher-{pid}-*")]
            yield run, folders
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


def step_seconds(run: Run, steps: int) -> list[float]:
    return [after.time - before.time for before, after in pairwise(run.train(steps + 1))]


def taken(folder: Path) -> int:
    """Buffers only grow, so this is the peak."""
    nbytes = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            nbytes += path.stat().st_blocks * 512
    return nbytes


def cost(run: Run, reached: int, struck: float, usual: float) -> tuple[float, int]:
    """The seconds by which the step after ``reached`` is late, and the steps that were redone."""
    before, old = next(stamp for stamp in run.stamps if stamp.step == reached), run.pids(0)

    def again() -> list[Stamp]:
        return [stamp for stamp in run.stamps if stamp.time > struck and stamp.pid not in old]

    done = run.wait(lambda: [stamp for stamp in again() if stamp.step > reached])
    return done.time - before.time - usual, reached + 1 - again()[0].step


def lose_a_host(run: Run, usual: float) -> tuple[float, int]:
    last = run.train(1)[-1]
    time.sleep(usual / 2)
    launchers = psutil.Process(run.pid).children()
    (second,) = (launcher for launcher in launchers if "--host=1" in launcher.cmdline())
    for process in [second, *second.children(recursive=True)]:
        process.suspend()
    return cost(run, last.step, time.monotonic(), usual)


def kill_under_torchrun(script: list[str], halfway: int, usual: float) -> tuple[float, int]:
    start = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    with contenders.running("torchrun + DCP", WORK, [*start, *script]) as run:
        run.wait(lambda: [stamp for stamp in run.of(0) if stamp.step == halfway])
        time.sleep(usual / 2)
        return cost(run, halfway, run.kill(0), usual)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench lost-host", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="a rank (default: 200)")
    parser.add_argument("--step-seconds", type=float, default=1.0, help="(default: 1)")
    parser.add_argument("--steps", type=int, default=15, help="that are timed (default: 15)")
    parser.add_argument("--every", type=int, default=100, help="steps a checkpoint (default: 100)")
    options = parser.parse_args()
    if min(options.megabytes, options.steps) < 1 or options.every < 2:
        parser.error("give at least 1 megabyte, 1 step, and 2 steps between checkpoints")
    if not 0 < options.step_seconds * options.every <= contenders.PATIENCE:
        parser.error(f"--every steps must take from 0 to {contenders.PATIENCE:g} seconds")
    nbytes, halfway = options.megabytes * 10**6, options.every * 3 // 2
    script = [str(JOB), *map(str, (nbytes, options.step_seconds, options.every))]
    print(f"2 ranks of {options.megabytes:,} MB, and steps that sleep {options.step_seconds:g} s")
    with on_hosts(1, script) as (run, (folder,)):
        plain, own = step_seconds(run, options.steps), taken(folder) / WORK.ranks
    with on_hosts(3, script) as (run, folders):
        copied, most = step_seconds(run, options.steps), max(map(taken, folders))
        ours, redone = lose_a_host(run, median(copied))
    theirs, their_redone = kill_under_torchrun(script, halfway, median(plain))
    row("without copies: seconds a step", plain)
    row("with copies: seconds a step", copied)
    row("median step: with copies / without", [median(copied) / median(plain)], most=1.02)
    row("a rank's own snapshots without copies, in states", [own / nbytes])
    row("what copies add to a host's memory, in states", [round((most - own) / nbytes, 1)], most=2)
    row("a lost host: steps redone", [redone], most=2)
    row("a lost host: seconds", [ours])
    row("torchrun + DCP: steps redone", [their_redone])
    row("torchrun + DCP: seconds", [theirs])
    row("a lost host: paft / torchrun + DCP", [ours / theirs], most=0.2)


if __name__ == "__main__":
    main()
