"""Compares two jobs that are both kept running, and take turns of a few steps.

The machine's speed drifts by more between two launches than the jobs differ. A job is stopped
while it waits, or its heartbeats would slow the other.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from scripts.benchmarks.contenders import COMMANDS, Run, running
from scripts.benchmarks.figures import ratio_of_totals, row
from scripts.benchmarks.stamps import Work


class Stepped(NamedTuple):
    run: Run
    take: Callable[[int], float]  # lets it take some steps, and gives their seconds


@contextmanager
def stepped(
    name: str, work: Work, warm_up: int, command: Callable[[Work], list[str]] | None = None
) -> Iterator[Stepped]:
    """A job that has taken `warm_up` steps, and waits."""
    work = work._replace(stepped=True)
    with running(name, work, (command or COMMANDS[name])(work)) as run, ExitStack() as stack:
        pipes = [os.open(run.folder / f"pipe{n}", os.O_RDWR) for n in range(work.replicas)]
        for pipe in pipes:
            stack.callback(os.close, pipe)  # which lets the job run, so that it can stop
        stack.callback(run.thaw)
        taken = 1  # a job reads its pipe after each step

        def take(steps: int) -> float:
            nonlocal taken
            start, taken = time.monotonic(), taken + steps
            run.thaw()
            for pipe in pipes:
                os.write(pipe, bytes(steps * work.ranks))
            last = taken * work.replicas * work.ranks - 1
            end = run.wait(lambda: run.stamps[last:]).time
            run.freeze()
            return end - start

        take(warm_up - 1)
        yield Stepped(run, take)


def take_turns(
    ours: Stepped, theirs: Stepped, steps: int, turns: int
) -> tuple[list[float], list[float]]:
    """The seconds of each job's turns."""
    both = [(ours, list[float]()), (theirs, list[float]())]
    for turn in range(turns):
        for job, seconds in both[:: -1 if turn % 2 else 1]:
            seconds.append(job.take(steps))
    return both[0][1], both[1][1]


def ratio_row(name: str, ours: list[float], theirs: list[float], most: float | None) -> None:
    ratio, error = ratio_of_totals(ours, theirs)
    row(name, [ratio], most, error=error)
