"""The cost of a SIGKILL, which comes from outside at a random moment of a step."""

import random
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from scripts.benchmarks.contenders import Run, running
from scripts.benchmarks.figures import over_median, row
from scripts.benchmarks.stamps import Stamp
from scripts.benchmarks.undisturbed import LARGE, SMALL, WARM_UP_STEPS

KILLED = SMALL._replace(samples=16, microbatches=6)
HEALED = LARGE._replace(samples=1, microbatches=4, pause=0.3, replicas=2)


class Recovery(NamedTuple):
    """In seconds. Stalls are what a survivor's step took beyond an ordinary one."""

    step: float
    stall: float  # in the step that the kill hit
    longest: float  # in any step until the replica was back
    back: float


def gaps(stamps: Sequence[Stamp]) -> list[float]:
    return [after.time - before.time for before, after in pairwise(stamps)]


def contribution(run: Run, replica: int, dead: set[int], since: float) -> Stamp:
    return run.wait(
        lambda: [s for s in run.of(replica, since) if s.pid not in dead and s.microbatches]
    )


def kill_one(run: Run, victim: int, chance: random.Random) -> Recovery:
    run.train(WARM_UP_STEPS)
    step = median(gaps(run.train(8)))
    time.sleep(chance.uniform(0, step))
    survivor, dead = (victim + 1) % run.work.replicas, run.pids(victim)
    killed = run.kill(victim)
    back = contribution(run, victim, dead, killed)
    run.train(2)
    before = [stamp for stamp in run.of(survivor) if stamp.time < killed][-1]
    after = run.of(survivor, before.time)
    # A kill that follows the reduction hits the next step, and not its own.
    hit = max(gaps(after)[:2])
    longest = max(hit, *gaps([stamp for stamp in after if stamp.step <= back.step]))
    return Recovery(step, hit - step, longest - step, back.time - killed)


def kill(rounds: int) -> None:
    print(f"One of 3 replicas killed, {KILLED.parameters / 1e6:.1f}M parameters")
    found: dict[str, dict[str, Sequence[float]]] = {}
    for name, kills in ("paft", 3 * rounds), ("torchft tuned", 2 * rounds), ("torchft", rounds):
        chance = random.Random(0)
        with running(name, KILLED) as run:
            each = [kill_one(run, number % KILLED.replicas, chance) for number in range(kills)]
        found[name] = dict(zip(Recovery._fields, zip(*each, strict=True), strict=True))
        row(f"{name}: seconds a step", found[name]["step"])
        row(f"{name}: stall, seconds", found[name]["stall"])
        row(f"{name}: longest stall until back, seconds", found[name]["longest"])
        row(f"{name}: back after, seconds", found[name]["back"], 1.0 if name == "paft" else None)
    ours = found.pop("paft")
    row("stall: paft / its own step", over_median(ours["stall"], ours["step"]), 1.0)
    for name, theirs in found.items():
        most = 0.4 if name == "torchft tuned" else None
        row(f"stall: paft / {name}", over_median(ours["stall"], theirs["stall"]), most)
        row(f"longest stall: paft / {name}", over_median(ours["longest"], theirs["longest"]))
        row(f"back after: paft / {name}", over_median(ours["back"], theirs["back"]), 0.2)


def heal_stall(run: Run) -> float:
    run.train(2)
    ordinary = run.train(3)
    microbatch = median(stamp.busy / stamp.microbatches for stamp in ordinary)
    dead = run.pids(1)
    back = contribution(run, 1, dead, run.kill(1))
    healing = run.wait(lambda: [stamp for stamp in run.of(0) if stamp.step == back.step])
    before = next(stamp for stamp in run.of(0) if stamp.step == back.step - 1)
    # The joiner takes a small share. What the survivor computes in its place is no stall.
    extra = healing.microbatches - ordinary[-1].microbatches
    return healing.time - before.time - median(gaps(ordinary)) - extra * microbatch


def heal(rounds: int) -> None:
    print(f"One of 2 replicas heals {12 * HEALED.parameters / 1e6:.0f} MB")
    with running("bare send", HEALED) as run:
        run.train(2)
        sends = gaps(run.train(2 * rounds))
    with running("paft", HEALED) as run:
        stalls = [heal_stall(run) for _ in range(rounds)]
    row("bare send: seconds", sends)
    row("paft: stall, seconds", stalls)
    row("stall: paft / bare send", ratios := over_median(stalls, sends))
    row("heal: the longest stall / bare send", [max(ratios)], 0.25)


def kill_all(run: Run, chance: random.Random) -> tuple[float, int]:
    """Seconds until the lost step is regained, and the steps that were applied twice."""
    # Kills must fall anywhere between two saves, and not soon after a start.
    run.train(chance.randint(15, 45))
    replicas = range(run.work.replicas)
    dead = {pid for replica in replicas for pid in run.pids(replica)}
    killed = run.kill(*replicas)
    first = contribution(run, 0, dead, killed)
    lost = max(stamp.step for stamp in run.stamps if stamp.pid in dead) + 1
    regained = run.wait(lambda: [stamp for stamp in run.stamps if stamp.step >= lost])
    first = min(first, *(s for s in run.stamps if s.time > killed and s.pid not in dead))
    return regained.time - killed, max(0, lost - first.step)


def all_killed(rounds: int) -> None:
    print(f"All 3 replicas killed, {KILLED.parameters / 1e6:.1f}M parameters")
    seconds = {}
    for name, kills in ("paft", 2 * rounds), ("torchrun + DCP", rounds):
        chance = random.Random(0)
        with running(name, KILLED._replace(checkpoints=True)) as run:
            seconds[name], again = zip(*(kill_all(run, chance) for _ in range(kills)), strict=True)
        most = 1 if name == "paft" else None
        row(f"all killed, {name}: most steps done again", [max(again)], most)
        row(f"{name}: seconds until the lost step is regained", seconds[name])
    row(
        "all killed: paft / torchrun + DCP",
        over_median(seconds["paft"], seconds["torchrun + DCP"]),
        0.15,
    )
