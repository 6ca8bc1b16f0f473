"""``job.map`` under kills beside fixed shares under torchrun, and the cost of large results."""

import argparse
import statistics
import sys
import time
from itertools import pairwise

import psutil

from paft import events
from scripts.benchmarks.contenders import HERE, Run, running
from scripts.benchmarks.figures import over_median, row
from scripts.benchmarks.goodput import KILL_EVERY
from scripts.benchmarks.stamps import Work

SMALL = Work(width=64, layers=2, samples=4, microbatches=4, replicas=4, checkpoints=True)


def command(name: str, work: Work, *arguments: object) -> list[str]:
    launcher = ["paft", "run", "--run-dir=run", f"--replicas={work.replicas}"]
    if name != "paft":
        launcher = ["torch.distributed.run", f"--nproc-per-node={work.replicas}"]
        launcher += ["--max-restarts=1000"]
    return [sys.executable, "-m", *launcher, str(HERE / "rollouts_job.py"), *map(str, arguments)]


def under_kills(run: Run, seconds: float) -> float:
    """The time of the rollouts that were trained on, over that of all replicas.

    The window ends at the first new step after the last kill, and each step counts once.
    """
    first = run.train(1)[0]
    for kill in range(round(seconds / KILL_EVERY)):
        while time.monotonic() < first.time + (kill + 0.5) * KILL_EVERY:
            time.sleep(0.05)
        pid = int((run.folder / f"pid{kill % run.work.replicas}").read_text())
        for each in psutil.Process(run.pid).children(recursive=True):
            if each.pid == pid:
                each.kill()
    end = first.time + seconds
    last = run.wait(lambda: [each for each in run.stamps if each.time >= end])
    lengths = {each.step: each.busy for each in run.stamps if first.step < each.step}
    useful = sum(length for step, length in lengths.items() if step <= last.step)
    return useful / run.work.replicas / (last.time - first.time)


def goodput(seconds: float, items: int) -> None:
    print(f"4 replicas, {items} heavy-tailed rollouts a step, one killed every {KILL_EVERY:.0f} s")
    with running("paft", SMALL, command("paft", SMALL, "shared", items)) as run:
        row("rollouts, job.map: goodput by the clock", [under_kills(run, seconds)], least=0.95)
        log = list(events.read(run.folder / "run"))
    steps = [each for each in log if isinstance(each, events.Committed)][1:]
    for part in "generating", "waiting", "redone", "absent":
        share = sum(getattr(each, part) for each in steps) / sum(each.seconds for each in steps)
        row(f"  {part}, by the event log", [share])
    with running("torchrun", SMALL, command("torchrun", SMALL, "fixed", items)) as run:
        row("rollouts, fixed shares under torchrun + DCP: goodput", [under_kills(run, seconds)])


def seconds_of_steps(run: Run, steps: int) -> list[float]:
    run.train(3)  # until the memory is warm
    return [b.time - a.time for a, b in pairwise(run.train(steps + 1))]


def results(megabytes: int) -> None:
    print(f"2 replicas share results of {megabytes} MB a step")
    pair = SMALL._replace(replicas=2, checkpoints=False)
    with running("torchrun", pair, command("torchrun", pair, "send", megabytes)) as run:
        row("bare send: seconds", sends := seconds_of_steps(run, 7))
    steps, peaks = {}, {}
    for size in 0, megabytes:
        with running("paft", pair, command("paft", pair, "large", size)) as run:
            steps[size] = seconds_of_steps(run, 7)
            family = psutil.Process(run.pid).children(recursive=True)
            others = [p for p in family if p.pid not in {each.pid for each in run.stamps}]
            peaks[size] = sum(p.memory_info().rss for p in (*others, psutil.Process(run.pid)))
    more = [each - statistics.median(steps[0]) for each in steps[megabytes]]
    row("job.map: seconds more than with empty results", more)
    row("large results: job.map / bare send", over_median(more, sends), 2.0)
    grown = (peaks[megabytes] - peaks[0]) / 1e6
    row("large results: MB more in the launcher and coordinator", [grown], megabytes / 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["goodput", "results"])
    parser.add_argument("--seconds", type=float, default=40.0)
    parser.add_argument("--items", type=int, default=256)
    parser.add_argument("--megabytes", type=int, default=1000)
    args = parser.parse_args()
    if args.only != "results":
        goodput(args.seconds, args.items)
    if args.only != "goodput":
        results(args.megabytes)


if __name__ == "__main__":
    main()
