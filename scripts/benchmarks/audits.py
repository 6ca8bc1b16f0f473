"""What `audit_every` costs while nothing is wrong.

The machine's speed drifts by more than that between two launches. So a job with audits and one
without are both kept running, and take turns of a few steps. The two parts of the cost are also
timed inside the audited job, where the drift cancels.
"""

import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from scripts.benchmarks.contenders import HERE, PATIENCE, Run, paft_command, running
from scripts.benchmarks.figures import paired, row
from scripts.benchmarks.stamps import Work
from scripts.benchmarks.undisturbed import SMALL

# The screen reads each gradient once, so its share falls as microbatches grow. The second work's
# have as many samples as the GPT example's have tokens.
WORKS = SMALL, SMALL._replace(width=512, samples=256)
EVERY, TURN = 100, 5  # steps
WARM_UP_STEPS = 7  # so that one turn has an audit in its middle, and the snapshot before it
MOST = 2.0  # percent of the step


@contextmanager
def gated(work: Work, every: int) -> Iterator[tuple[Run, Callable[[int], float]]]:
    """A job, and a function that lets it take some steps and gives their seconds."""
    script = [str(HERE / "audits_job.py"), str(every)]
    command = [*paft_command(work)[:-1], f"--hang-timeout={PATIENCE}", *script]  # it waits its turn
    with ExitStack() as stack, running("paft", work, command) as run:
        gates, replicas = [], range(work.replicas)
        for replica in replicas:
            os.mkfifo(path := run.folder / f"gate{replica}")
            gates.append(os.open(path, os.O_RDWR))
            stack.callback(os.close, gates[-1])

        def take(steps: int) -> float:
            start, count = time.monotonic(), len(run.stamps) + steps * work.replicas
            for gate in gates:
                os.write(gate, bytes(steps))
            return run.wait(lambda: run.stamps[count - 1 :]).time - start

        take(WARM_UP_STEPS)
        yield run, take
        stack.close()  # which lets the job run, so that it can stop


def cost(work: Work, rounds: int) -> None:
    size = f"{work.parameters / 1e6:.1f}M parameters, microbatches of {work.samples}"
    print(f"audit_every={EVERY}, {size}, {work.replicas} replicas")
    plain, audited, turns = list[float](), list[float](), EVERY // TURN
    with gated(work, 0) as (_, take_plain), gated(work, EVERY) as (run, take_audited):
        both = [(plain, take_plain), (audited, take_audited)]
        for turn in range(rounds * turns):
            for seconds, take in both[:: -1 if turn % 2 else 1]:
                seconds.append(take(TURN))
    screens, audits = [], []
    for number in range(rounds):
        own, first = audited[number * turns :][:turns], WARM_UP_STEPS + number * EVERY
        busy = [stamp.busy for stamp in run.stamps if first < stamp.step <= first + EVERY]
        screens.append(100 * sum(busy) / work.replicas / sum(own))
        at = (EVERY - WARM_UP_STEPS) // TURN
        audits.append(
            100 * (own[at] - statistics.median(own[at - 2 : at] + own[at + 1 :])) / sum(own)
        )
    row("without audits: seconds a step", [seconds / TURN for seconds in plain])
    row("the screen: percent of the step", screens)
    row("the audits: percent of the step", audits)
    row("both: percent of the step", list(map(sum, zip(screens, audits, strict=True))), MOST)
    ratios = paired(audited, plain)
    error = statistics.stdev(ratios) / math.sqrt(len(ratios))
    row("by turns: percent that audits add", [100 * (sum(audited) / sum(plain) - 1)], MOST)
    row("by turns: its standard error", [100 * error])


def audits(rounds: int) -> None:
    for work in WORKS:
        cost(work, rounds)
