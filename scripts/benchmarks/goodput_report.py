"""Checks ``paft report`` against the clock, and times it on a log of a million events.

Accuracy: the GPT example runs undisturbed and under faults, in turn. The reported goodput is set
beside the ratio of the two wall times, taken outside paft. That ratio forgives what both runs pay,
chiefly start-up, and goodput does not, so the ratio of the two goodputs is printed too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from paft import events
from paft.goodput.accounting import account

PAFT = [sys.executable, "-m", "paft"]
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_gpt.py"


def train(run_dir: Path, steps: int, faults: list[str]) -> float:
    options = ["--replicas", "3", "--run-dir", str(run_dir), *(f"--inject={f}" for f in faults)]
    script = [str(EXAMPLE), f"--steps={steps}", f"--checkpoint-dir={run_dir / 'checkpoints'}"]
    start = time.monotonic()
    command = [*PAFT, "run", *options, *script, "--checkpoint-every=200"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return time.monotonic() - start


def accuracy(folder: Path, steps: int, pairs: int) -> None:
    faults = [f"kill:replica={n % 3},step={steps * n // 10}" for n in (1, 2, 3, 8, 9)]
    faults += [
        f"freeze:replica=1,step={steps * 4 // 10}",
        f"kill:replica=all,step={steps * 3 // 4}",
    ]
    print(f"3 replicas, {steps} steps; faults: {' '.join(faults)}")
    print("undisturbed s  disturbed s  wall ratio  goodput  over undisturbed goodput  step ms")
    for pair in range(pairs):
        calm_dir, stormy_dir = folder / f"calm-{pair}", folder / f"stormy-{pair}"
        calm_wall, stormy_wall = train(calm_dir, steps, []), train(stormy_dir, steps, faults)
        calm, stormy = account(calm_dir), account(stormy_dir)
        # If these two differ, the machine's speed changed between the runs.
        paces = " / ".join(f"{1000 * (r.costs.step_seconds or 0):.1f}" for r in (calm, stormy))
        print(
            f"{calm_wall:13.1f}{stormy_wall:13.1f}{calm_wall / stormy_wall:12.1%}"
            f"{stormy.goodput:9.1%}{stormy.goodput / calm.goodput:26.1%}  {paces}",
            flush=True,
        )


def long_run() -> Iterator[events.Event]:
    """512 replicas, of which one is killed every 100 steps."""
    yield events.RunStarted(format=1, command=["train.py"], replicas=512, replica_size=64)
    yield events.Began(step=0, branch="b", source="scratch", replicas=[], rollback=False)
    for step in range(1, sys.maxsize):
        life, moment = divmod(step, 100)
        who = (life % 512, life)
        if moment == 50:
            yield events.ReplicaLost(*who, step, events.Cause("killed", "SIGKILL"), True)
            yield events.ReplicaStarted(*who, ["0/0"], restart=True)
        elif moment == 55:
            yield events.Healed(*who, step - 1, [0], 0.5)
        replicas = 511 if 50 <= moment < 55 else 512
        yield events.Committed(step, replicas, 1024, 1.0, int(moment == 50), int(moment == 55))


def scale(run_dir: Path, count: int) -> None:
    run_dir.mkdir()
    with (run_dir / events.LOG_NAME).open("wb") as log:
        for number, event in zip(range(count), long_run(), strict=False):
            event.time = 1.8e9 + number
            log.write(msgspec.json.encode(event) + b"\n")
        log.write(b'{"event":"committed","ti')
    page, output = run_dir / "page.html", run_dir / "report.json"
    for flags in ([], ["--html", str(page)]):
        with output.open("w") as stdout:
            command = [*PAFT, "report", str(run_dir), "--json", *flags]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=stdout).pid, 0)
        if status:
            sys.exit("paft report failed.")
        step = json.loads(output.read_text())["step"]
        print(
            f"{count:>9,} events, to step {step:>7,}: {usage.ru_utime + usage.ru_stime:.1f} s of "
            f"CPU, {usage.ru_maxrss / 1024:.0f} MiB"
            + (f", with a page of {page.stat().st_size / 1000:.0f} kB" if flags else "")
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--pairs", type=int, default=1, help="of runs; 0 times the long log only")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for count in (100_000, 1_000_000):
            scale(Path(folder, str(count)), count)
        if args.pairs:
            accuracy(Path(folder), args.steps, args.pairs)


if __name__ == "__main__":
    main()
