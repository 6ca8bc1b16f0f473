"""The share of training that is left when a replica is killed every few seconds.

The machine's speed drifts by more than paft loses, so each kill takes turns with a calm stretch of
the same launch.
"""

import random
import time
from itertools import pairwise
from typing import NamedTuple

from scripts.benchmarks.contenders import Run, running
from scripts.benchmarks.disturbed import contribution
from scripts.benchmarks.figures import ratio_of_totals, row
from scripts.benchmarks.stamps import Work

# Replicas that compete for cores would gain from each other's deaths, so these mostly sleep.
PACED = Work(width=256, layers=5, samples=16, pause=0.025, checkpoints=True)
KILL_EVERY, CALM, SLOW_START = 10.0, 2.0, 4.0  # seconds
MOST_TURNS = 30


class Turn(NamedTuple):
    rate: float  # microbatches a second, in the calm stretches before and after
    seconds: float  # from the kill on
    trained: float  # what those seconds' progress takes at that rate
    back: float  # seconds until the replica contributed again


def progress(run: Run, moment: float) -> float:
    """The microbatches that had reached the model by then, each counted once, interpolated."""
    sizes: dict[int, dict[int, int]] = {}
    reached: dict[int, float] = {}
    for stamp in run.stamps:
        sizes.setdefault(stamp.step, {}).setdefault(stamp.replica, stamp.microbatches)
        reached.setdefault(stamp.step, stamp.time)
    total = 0.0
    for (_, start), (step, end) in pairwise(reached.items()):
        size = min(sum(sizes[step].values()), run.work.microbatches)  # a replay does not count
        total += size * min(max((moment - start) / (end - start), 0), 1)
    return total


def train_until(run: Run, moment: float) -> float:
    """Returns the time of the first step after that moment that is not a repeated one."""
    run.wait(lambda: [stamp for stamp in run.stamps[-1:] if stamp.time >= moment])
    newest = max(stamp.step for stamp in run.stamps)
    return run.wait(lambda: [stamp for stamp in run.stamps if stamp.step > newest]).time


def take_turn(run: Run, victim: int, chance: random.Random) -> Turn:
    """A replica that needs longer than KILL_EVERY to come back makes its turn longer."""
    time.sleep(chance.uniform(0, 0.2))
    dead, before = run.pids(victim), run.stamps[-1].time
    killed = run.kill(victim)
    back = contribution(run, victim, dead, killed).time
    end = train_until(run, max(killed + KILL_EVERY, back))
    train_until(run, end + CALM)
    calm = sum(progress(run, start + CALM) - progress(run, start) for start in (before - CALM, end))
    rate = calm / (2 * CALM)
    trained = (progress(run, end) - progress(run, killed)) / rate
    return Turn(rate, end - killed, trained, back - killed)


def share_of(turns: list[Turn]) -> tuple[float, float]:
    return ratio_of_totals([turn.trained for turn in turns], [turn.seconds for turn in turns])


def shows_loss(turns: list[Turn]) -> bool:
    share, error = share_of(turns)
    return share + 2 * error < 1


def measure(name: str, work: Work, least_turns: int) -> None:
    """Takes turns until the loss is twice its standard error."""
    turns, chance = list[Turn](), random.Random(0)
    with running(name, work) as run:
        train_until(run, run.train(10)[-1].time + CALM)
        while len(turns) < least_turns or (len(turns) < MOST_TURNS and not shows_loss(turns)):
            turns.append(take_turn(run, len(turns) % work.replicas, chance))
    row(f"{name}: microbatches a second, undisturbed", [turn.rate for turn in turns])
    row(f"{name}: back after, seconds", [turn.back for turn in turns])
    row(f"{name}: seconds lost a kill", [turn.seconds - turn.trained for turn in turns])
    if shows_loss(turns):
        share, error = share_of(turns)
        least = 0.95 if name == "paft" and not work.start else 0
        row(f"{name}: goodput, {len(turns)} kills", [share], least=least, error=error)
    else:
        print(f"  {name}: no goodput, as {MOST_TURNS} turns could not tell its loss from noise")


def goodput(rounds: int) -> None:
    print(f"One of 3 replicas killed every {KILL_EVERY:.0f} s; the rate over the undisturbed rate")
    measure("paft", PACED, 2 * rounds)
    for name in "torchft tuned", "torchft", "torchrun + DCP":
        measure(name, PACED, rounds + 1)
    print(f"The same with a script that needs {SLOW_START:.0f} s more to reach its loop")
    for name in "paft", "torchft tuned":
        measure(name, PACED._replace(start=SLOW_START), max(rounds, 2))
