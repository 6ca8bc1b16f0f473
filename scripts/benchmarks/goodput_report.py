"""Checks ``paft report`` against the clock, and times it on a log of a million events.

Accuracy: one job runs undisturbed and another under faults. The reported goodput is set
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from paft import events
from paft.goodput.accounting import account
from paft.goodput.summary import RunReport

PAFT = [sys.executable, "-m", "paft"]


def work(steps: int, checkpoint_dir: str) -> None:
    """The training script. It sleeps as if it waited for a GPU, so replicas do not share cores."""
    import torch

    import paft

    model = torch.nn.Linear(256, 256)
    optimizer = torch.optim.AdamW(model.parameters())
    with paft.Job(model, optimizer, 6, checkpoint_dir=checkpoint_dir) as job:
        for step in job.steps(steps):
            for _ in step:
                time.sleep(0.08 + 0.04 * step.number / steps)  # steps drift by half
                model(torch.randn(4, 256)).square().mean().backward()
            optimizer.step()


def train(run_dir: Path, steps: int, faults: list[str]) -> tuple[float, RunReport]:
    options = ["--replicas", "3", "--run-dir", str(run_dir), *(f"--inject={f}" for f in faults)]
    script = [__file__, f"--steps={steps}", f"--work={run_dir / 'checkpoints'}"]
    start = time.monotonic()
    run = subprocess.run([*PAFT, "run", *options, *script], capture_output=True, text=True)
    wall = time.monotonic() - start
    if run.returncode:
        sys.exit(run.stderr)
    return wall, account(run_dir)


def accuracy(folder: Path, steps: int) -> None:
    faults = [f"kill:replica={n % 3},step={steps * n // 10}" for n in (1, 2, 9)]
    faults += [
        f"freeze:replica=1,step={steps * 3 // 10}",
        f"hang:replica=2,step={steps * 4 // 10}",
        f"fail:slot=0/0,step={steps * 5 // 10},for={steps / 30:g}s",
        f"kill:replica=all,step={steps * 8 // 10}",
    ]
    print(f"3 replicas, {steps} steps; faults: {' '.join(faults)}", flush=True)
    with ThreadPoolExecutor() as pool:  # side by side, so that both meet the same noise
        calm_run = pool.submit(train, folder / "undisturbed", steps, [])
        stormy_wall, stormy = train(folder / "disturbed", steps, faults)
        calm_wall, calm = calm_run.result()
    print(", ".join(f"{part} {seconds:.1f} s" for part, seconds in stormy.parts.items() if seconds))
    print(f"wall times: {calm_wall:.1f} s over {stormy_wall:.1f} s = {calm_wall / stormy_wall:.1%}")
    print(f"reported goodput: {stormy.goodput:.1%}")
    print(f"over the undisturbed run's {calm.goodput:.1%}: {stormy.goodput / calm.goodput:.1%}")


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
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--only", choices=["accuracy", "scale"])
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(args.steps, args.work)
        return
    with tempfile.TemporaryDirectory() as folder:
        if args.only != "accuracy":
            for count in (100_000, 1_000_000):
                scale(Path(folder, str(count)), count)
        if args.only != "scale":
            accuracy(Path(folder), args.steps)


if __name__ == "__main__":
    main()
