"""Trains sharded replicas through hundreds of mixed faults, and checks what is left at the end.

It fails unless the final state is that of an undisturbed run, bit for bit, the job never stood
still for long, and no process, descriptor or shared memory was leaked.
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from paft import events

SCRIPT = Path(__file__).with_name("soak_job.py")
MARK = "PAFT_SOAK"  # in the environment of every process of the run, however it is orphaned
FLEET = ["--replicas=3", "--replica-size=2", "--spares=2", "--hang-timeout=3"]
PAUSE = 0.05  # seconds of sleep a step
STANDSTILL = 150.0  # seconds without a commit; the last intact replica may hang for 120
SLACK = 24  # descriptors: connections to peers come and go

PHASES = ("forward", "backward", "reduce", "vote", "commit", "optimizer")
MIX = {  # and each fault's share. A flipped bit is left out: a lone survivor would keep it.
    **{f"kill:replica={replica}": 16 for replica in range(3)},
    **{f"kill:phase={phase}": 15 for phase in PHASES},
    **{f"kill:phase={phase}": 14 for phase in ("heal", "donate")},
    "kill:phase=checkpoint": 10,
    "kill:phase=restore": 5,
    "kill:replica=leader": 10,
    "kill:replica=all": 8,
    "kill:coordinator": 18,
    "kill:coordinator,phase=commit": 15,
    "kill:writer": 25,
    "freeze": 8,
    "freeze:for=300ms": 55,
    "freeze:coordinator": 5,
    "freeze:writer,for=1s": 20,
    "hang": 4,
    "gil:for=300ms": 50,
    "raise:phase=backward": 15,
    "slow:by=30ms": 15,
    "cut": 15,
    "fail:for=1s": 15,
    "wipe": 15,
    "away:dir={checkpoints},for=1s": 22,
    "damage:dir={checkpoints}": 4,
}


def injections(count: int, seconds: float, seed: int, folder: Path) -> Iterator[str]:
    """Each fault at its own rate, so that ``count`` in all are due in about ``seconds``."""
    for fault, share in MIX.items():
        rate = count * share / sum(MIX.values()) / seconds
        text = fault.format(checkpoints=folder / "checkpoints")
        yield f"--inject={text}{',' if ':' in text else ':'}rate={rate:.5f},seed={seed}"


def launch(folder: Path, flags: list[str], steps: int, pause: float) -> subprocess.Popen[bytes]:
    folder.mkdir()
    words = [sys.executable, "-m", "paft", "run", f"--run-dir={folder}", *flags, str(SCRIPT)]
    with (folder / "output").open("wb") as output:
        return subprocess.Popen(
            [*words, str(folder), str(steps), str(pause)],
            env=os.environ | {MARK: str(folder)},
            stdout=output,
            stderr=output,
        )


def processes(folder: Path) -> list[psutil.Process]:
    everyone = psutil.process_iter(["environ"])
    return [each for each in everyone if (each.info["environ"] or {}).get(MARK) == str(folder)]


def shared_memory(launcher: int) -> list[Path]:
    return list(Path("/dev/shm").glob(f"paft-launcher-{launcher}-*"))


def census(folder: Path, launcher: int) -> dict[str, int]:
    """What must not grow with the number of faults."""
    counts: dict[str, int] = defaultdict(int)
    for process in processes(folder):
        with contextlib.suppress(psutil.Error):
            if process.pid == launcher:
                role = "launcher"
            elif "paft.launch.coordinator" in process.cmdline():
                role = "coordinator"
            elif "paft.launch.forkserver" in process.cmdline():
                role = "fork server" if process.ppid() == launcher else "worker"
            elif "paft.checkpoint.service" in process.cmdline():
                role = "writer"
            else:
                continue  # between fork and exec, it holds its parent's descriptors
            key = f"descriptors of a {role}"
            counts[key] = max(counts[key], process.num_fds())
            counts["processes"] += 1
    for scratch in shared_memory(launcher):
        counts["files in shared memory"] = sum(len(files) for _, _, files in os.walk(scratch))
    return counts


def watch(launcher: subprocess.Popen[bytes], folder: Path, count: int) -> list[dict[str, int]]:
    """Take a census every few seconds, and stop the job once it has had enough faults."""
    censuses: list[dict[str, int]] = []
    progress, moved = 0, time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            code = launcher.wait(3)
            if code:
                sys.exit(f"The run failed with exit code {code}; see {folder / 'output'}.")
            return censuses
        log = folder / events.LOG_NAME
        kinds = Counter(map(type, events.read(folder))) if log.exists() else Counter()
        if kinds[events.Committed] > progress:
            progress, moved = kinds[events.Committed], time.monotonic()
            censuses.append(census(folder, launcher.pid))
        elif time.monotonic() - moved > STANDSTILL:
            sys.exit(f"The job hung: no commit for {STANDSTILL:.0f} s; see {folder / 'output'}.")
        if kinds[events.Injected] >= count:
            (folder / "stop").touch()


def final_state(folder: Path) -> set[tuple[Any, ...]]:
    """One entry a rank, if all replicas agree."""
    notes = map(json.loads, (folder / "notes.jsonl").read_text().splitlines())
    return {(note["steps"], note["rank"], note["hash"], note["loss"]) for note in notes}


def tell_story(folder: Path) -> None:
    log = list(events.read(folder))
    faults = Counter(e.text.split("rate=")[0][:-1] for e in log if isinstance(e, events.Injected))
    for text, times in faults.most_common():
        print(f"{times:6}  {text.replace(str(folder) + '/', '')}")
    print(f"{faults.total():6}  faults in all")
    losses = Counter(e.cause.kind for e in log if isinstance(e, events.ReplicaLost))
    print(f"replicas lost: {losses.total()}", dict(losses.most_common()))
    print(
        "rollbacks:", Counter(e.source for e in log if isinstance(e, events.Began) and e.rollback)
    )
    kinds = Counter(map(type, log))
    for kind in events.Committed, events.Retried, events.Healed, events.CoordinatorStarted:
        print(f"{kind.__name__}: {kinds[kind]}")
    commits = [e.time for e in log if isinstance(e, events.Committed)]
    print(f"longest time without a commit: {max(b - a for a, b in pairwise(commits)):.1f} s")


def leaks(folder: Path, launcher: int, censuses: list[dict[str, int]]) -> Iterator[str]:
    third = max(1, len(censuses) // 3)
    for name in sorted({name for each in censuses for name in each}):
        early, late = (
            max(each.get(name, 0) for each in part)
            for part in (censuses[:third], censuses[-third:])
        )
        print(f"{name}: at most {early} in the first third, {late} in the last")
        if late > early + SLACK:
            yield f"{name} grew from {early} to {late}"
    yield from (f"process {process.pid} outlived the run" for process in processes(folder))
    yield from (f"{path} outlived the run" for path in shared_memory(launcher))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--rate", type=float, default=1.1, help="faults due a second")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.faults < 1 or not options.rate > 0:
        parser.error("--faults and --rate must be above zero")
    top = Path(tempfile.mkdtemp(prefix="paft-soak-"))
    rough, calm, started = top / "disturbed", top / "undisturbed", time.monotonic()
    print(f"Watch it with: paft status {rough} --watch", flush=True)

    faults = injections(options.faults, options.faults / options.rate, options.seed, rough)
    launcher = launch(rough, [*FLEET, *faults], 10**9, PAUSE)
    try:
        censuses = watch(launcher, rough, options.faults)
    finally:
        launcher.kill()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{time.monotonic() - started:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU-seconds")
    tell_story(rough)
    problems = list(leaks(rough, launcher.pid, censuses))

    state = final_state(rough)
    if launch(calm, ["--replica-size=2"], min(state)[0], 0).wait():
        sys.exit(f"The undisturbed run failed; see {calm / 'output'}.")
    print(f"disturbed:   {sorted(state)}\nundisturbed: {sorted(final_state(calm))}")
    if state != final_state(calm):
        problems.append("the final states differ")
    if problems:
        sys.exit(f"FAILED: {'; '.join(problems)}. The runs are in {top}.")
    shutil.rmtree(top)
    print("Bit-identical, with no hang and no leak.")


if __name__ == "__main__":
    main()
