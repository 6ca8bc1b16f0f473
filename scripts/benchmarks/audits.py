"""What `audit_every` costs while nothing is wrong.

The machine's speed drifts by more than that between two launches. So a job with audits and one
without are both kept running, and take turns of a few steps.
"""

import os
import time
from contextlib import ExitStack

from scripts.benchmarks.contenders import Run, paft_command, running
from scripts.benchmarks.figures import row
from scripts.benchmarks.undisturbed import SMALL

EVERY, TURN = 100, 5  # steps


def take_turn(run: Run, gates: list[int], until: int) -> float:
    start = time.monotonic()
    for gate in gates:
        os.write(gate, bytes(TURN))
    replicas = range(run.work.replicas)
    ends = [run.wait(lambda n=n: run.of(n)[until - 1 :]) for n in replicas]  # type: ignore[misc]
    return max(end.time for end in ends) - start


def audits(rounds: int) -> None:
    print(f"Undisturbed, {SMALL.parameters / 1e6:.1f}M parameters, {SMALL.replicas} replicas")
    with ExitStack() as stack:
        jobs = []
        for options in [], [f"audit={EVERY}"]:
            command = paft_command(SMALL, "exact", "gated", *options)
            run, gates = stack.enter_context(running("paft", SMALL, command)), list[int]()
            for replica in range(SMALL.replicas):
                os.mkfifo(path := run.folder / f"gate{replica}")
                gates.append(os.open(path, os.O_RDWR))
                stack.callback(os.close, gates[-1])
            take_turn(run, gates, TURN)
            jobs.append((run, gates))
        seconds = [[0.0] * rounds for _ in jobs]
        for turn in range(rounds * EVERY // TURN):
            for at in (0, 1)[:: -1 if turn % 2 else 1]:
                seconds[at][turn * TURN // EVERY] += take_turn(*jobs[at], (turn + 2) * TURN)
    row("without audits: seconds a step", [total / EVERY for total in seconds[0]])
    ratios = [audited / plain for plain, audited in zip(*seconds, strict=True)]
    row(f"step: audit_every={EVERY} / without", ratios, 1.02)
