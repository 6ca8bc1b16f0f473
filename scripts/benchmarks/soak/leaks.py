"""What must not grow with the number of faults, or outlive the run."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator

import psutil

from paft.training.replay.updates import SLOTS
from scripts.benchmarks.soak.hosts import Run

SLACK = 24  # connections to peers come and go
_SLOT = re.compile(f"-({'|'.join(map(str, range(SLOTS)))})$")


def census(run: Run) -> Counter[str]:
    counts = Counter({"processes": len(run.processes())})
    for host in run.hosts:
        for role, process in host.processes():
            if role == "other":
                continue  # between fork and exec, it holds its parent's descriptors
            with contextlib.suppress(psutil.Error):
                held = {"descriptors": process.num_fds(), "threads": process.num_threads()}
                counts |= Counter({f"{what} of a {role}": n for what, n in held.items()})
        for scratch in host.shared_memory(ever=True):
            for folder, _, files in os.walk(scratch):
                # A rank's records of updates fill a fixed number of slots, and count as one file.
                records = folder.endswith("/updates")
                names = {_SLOT.sub("", name) for name in files} if records else files
                counts["files in shared memory"] += len(names)
    return counts


def leaks(run: Run, censuses: list[Counter[str]]) -> Iterator[str]:
    third = max(1, len(censuses) // 3)
    for name in sorted({name for each in censuses for name in each}):
        early, late = (
            max(each[name] for each in part) for part in (censuses[:third], censuses[-third:])
        )
        print(f"{name}: at most {early} in the first third, {late} in the last")
        if early and late > early + SLACK:
            yield f"{name} grew from {early} to {late}"
    yield from (f"process {process.pid} outlived the run" for process in run.processes())
    for host in run.hosts:
        yield from (f"{path} outlived the run" for path in host.shared_memory(ever=True))
