"""Trains through hundreds of mixed faults for each seed, and checks what is left at the end.

It fails unless the final state is that of an undisturbed run, bit for bit, the job never stood
still for long, and no process, thread, descriptor or shared memory was leaked.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from scripts.benchmarks.soak import injections
from scripts.benchmarks.soak.hosts import Failure, Run
from scripts.benchmarks.soak.leaks import census, leaks
from scripts.benchmarks.soak.setups import SETUPS, setup_of
from scripts.benchmarks.soak.story import Story
from scripts.benchmarks.soak.strikes import Striker

PAUSE = 0.03  # seconds of sleep a step
STANDSTILL = 300.0  # seconds without a commit; a busy machine takes minutes to import torch
CENSUS_EVERY = 3.0  # seconds
TELL_EVERY = 50  # faults


def watch(run: Run, story: Story, striker: Striker, faults: int) -> list[Counter[str]]:
    """Strike until the job has had enough faults, and then stop it."""
    censuses, counted, told, stop = [], story.moved, 0, run.folder / "stop"
    while run.goes_on():
        time.sleep(0.03)
        story.follow()
        striker.end_what_is_over()
        if time.monotonic() - story.moved > STANDSTILL:
            raise Failure(f"no commit for {STANDSTILL:.0f} s")
        if stop.exists():
            continue
        if story.moved > counted + CENSUS_EVERY:
            counted = story.moved
            censuses.append(census(run))
        delivered = story.delivered.total() + striker.delivered.total()
        if delivered >= told + TELL_EVERY:
            told = delivered
            print(f"step {story.step}: {delivered} faults so far")
        if delivered < faults:
            striker.strike_if_due()
        elif striker.all_up():  # a launcher that came after the end would begin another launch
            stop.touch()
    story.follow()
    return censuses


def soak(top: Path, seed: int, faults: int, rate: float) -> Counter[str]:
    """Returns the faults that were delivered, or raises ``Failure``."""
    setup, started = setup_of(seed), time.monotonic()
    flags = ["--hang-timeout=8", *injections.flags(setup, rate, seed)]
    with closing(Run(top / "disturbed", setup, setup, flags, 10**9, PAUSE)) as rough:
        print(f"Seed {seed}, {setup.name}. Watch it with: paft status {rough.folder} --watch")
        story = Story(rough.folder)
        striker = Striker(rough, setup, story, seed)
        try:
            censuses = watch(rough, story, striker, faults)
        finally:
            delivered = story.delivered + striker.delivered
            tell(delivered, f"in {time.monotonic() - started:.0f} s")
            story.tell()
        problems = list(leaks(rough, censuses))
    sources = story.after_lost_hosts
    # Other faults wipe copies, so some of these rollbacks do need storage.
    if setup.replicas == 1 and sources.total() >= 4 and sources["memory"] < sources.total() / 2:
        problems.append("most lost hosts sent the job back to storage")
    state = rough.final_state()
    with closing(Run(top / "undisturbed", setup, setup.smallest, [], min(state)[0], 0)) as calm:
        while calm.goes_on():
            time.sleep(0.2)
    print(f"disturbed:   {sorted(state)}\nundisturbed: {sorted(calm.final_state())}")
    if state != calm.final_state():
        problems.append("the final states differ")
    if problems:
        raise Failure("; ".join(problems))
    return delivered


def tell(faults: Counter[str], where: str) -> None:
    for name, times in faults.most_common():
        print(f"{times:6}  {name}")
    print(f"{faults.total():6}  faults {where}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=500, help="for each seed")
    parser.add_argument("--rate", type=float, default=0.6, help="of injected faults, a second")
    names = "; ".join(f"{seed}: {setup.name}" for seed, setup in enumerate(SETUPS))
    parser.add_argument(
        "--seed", type=int, nargs="+", default=range(len(SETUPS)), help=f"{names}; and so on, anew"
    )
    options = parser.parse_args()
    if options.faults < 1 or not options.rate > 0 or min(options.seed) < 0:
        parser.error("--faults and --rate must be above zero, and no seed below it")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its launchers end too
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    survived, failed = Counter[str](), False
    for seed in options.seed:
        top = Path(tempfile.mkdtemp(prefix="paft-soak-"))
        try:
            survived += soak(top, seed, options.faults, options.rate)
        except Failure as failure:
            failed = True
            print(f"FAILED: {failure}. The runs are in {top}.\n")
        else:
            shutil.rmtree(top)
            print("Bit-identical, with no hang and no leak.\n")
    if len(options.seed) > 1:
        tell(survived, "in the runs that passed")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
