"""Times two full racks (144 slots, 128 ranks) through the loss of a rank, and measures memory.

It runs examples/nvl72.py with a kill and then without, and compares the weights. Memory is the
peak of the proportional set size (PSS), summed over the launcher and all its descendants.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from paft import events

EXAMPLE = Path(__file__).parents[2] / "examples" / "nvl72.py"
SAMPLE_SECONDS = 4.0  # a sample walks the page tables of every process, which slows the run


def pss(launcher: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (launcher, *launcher.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name: str, run_dir: Path, flags: list[str]) -> str:
    """Print a run's figures, and return its weight hash."""
    command = [sys.executable, "-m", "paft", "run", "--platform=clemente", "--racks=2"]
    command += ["--min-replicas=2", f"--run-dir={run_dir}", *flags, str(EXAMPLE)]
    start, used, peak = time.time(), cpu_seconds(), 0
    with tempfile.TemporaryFile("w+") as file:
        launcher = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        while True:
            with suppress(psutil.TimeoutExpired):
                code = launcher.wait(SAMPLE_SECONDS)
                break
            peak = max(peak, pss(launcher))
        file.seek(0)
        output = file.read()
    if code:
        sys.exit(output)
    wall, cpu = time.time() - start, cpu_seconds() - used
    print(f"{name}: {wall:.1f} s, {cpu:.1f} CPU-s, {peak / 2**30:.2f} GiB")
    for event in events.read(run_dir):
        if not isinstance(event, events.SlotChanged):
            step = f" {event.step}" if hasattr(event, "step") else ""
            print(f"{event.time - start:8.1f} s  {type(event).__name__}{step}", flush=True)
    return output.split("weight hash: ")[1].split()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slice", type=int, default=64, help="ranks a rack")
    flags = [f"--slice={parser.parse_args().slice}"]
    kill = "--inject=kill:replica=1,rank=1,step=2,phase=reduce"
    with tempfile.TemporaryDirectory() as folder:
        stormy = measure("with a kill", Path(folder) / "stormy", [*flags, kill])
        calm = measure("undisturbed", Path(folder) / "calm", flags)
    print(f"weight hashes: {stormy} and {calm}")
    sys.exit(stormy != calm)


if __name__ == "__main__":
    main()
