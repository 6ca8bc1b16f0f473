"""Runs paft and its peers in turn on the same work, and prints medians with their ranges.

With no name, every measure but gpu and soak runs. docs/benchmarks.md gives the methods. Those in
the second group below are programs with options of their own: scripts/bench checkpoints --help
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version

from scripts.benchmarks import (
    audit_catches,
    audits,
    buildings,
    buildings_loss,
    commits,
    contenders,
    disturbed,
    failover,
    figures,
    goodput,
    shared_writing,
    storage_requests,
    undisturbed,
)

MEASURES: dict[str, Callable[[int], None]] = {
    "step-5m": undisturbed.small,
    "step-50m": undisturbed.large,
    "step-short": undisturbed.short,
    "sharded": undisturbed.sharded,
    "trainer": undisturbed.trainer,
    "kill": disturbed.kill,
    "heal": disturbed.heal,
    "all-killed": disturbed.all_killed,
    "goodput": goodput.goodput,
    "audits": audits.audits,
    "audit-catches": audit_catches.catches,
    "buildings": buildings.link,
    "buildings-loss": buildings_loss.losses,
    "commits": commits.commits,
    "failover": failover.failover,
    "requests": storage_requests.requests,
    "writers": shared_writing.durable,
}
WITHOUT_PEERS = {"audit-catches", "buildings-loss", "commits", "failover", "requests", "writers"}
PROGRAMS = {
    "checkpoints": "checkpoints",
    "gpu": "gpu",
    "lost-host": "lost_host",
    "racks": "racks",
    "rollouts": "rollouts",
    "snapshots": "snapshots",
    "soak": "soak",
    "report": "goodput_report",
}
# torchft does not import with later releases of opentelemetry.
PEERS = ["torchft==0.2.0", "opentelemetry-sdk==1.39.1", "numpy"]


def install_peers() -> None:
    environment, constraints = contenders.PEERS.parent, contenders.HERE.parent / "constraints.txt"
    stamp, wanted = environment / "installed", f"{environment} {PEERS} {constraints.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing the peers into {environment.name} ...", file=sys.stderr)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip = [str(contenders.PEERS / "pip"), "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "--constraint", constraints, *PEERS], check=True)
    stamp.write_text(wanted)


def require_namespaces() -> None:
    if not shutil.which("unshare") or subprocess.run([*contenders.ISOLATED, "true"]).returncode:
        sys.exit(
            "The peers listen on every interface, so they run in a network namespace. That needs "
            "unshare (util-linux), ip (iproute2) and the right to make user namespaces."
        )


def program(name: str, *arguments: str) -> int:
    command = [sys.executable, "-m", f"scripts.benchmarks.{PROGRAMS[name]}", *arguments]
    return subprocess.run(command).returncode


def measure(name: str, rounds: int) -> int:
    """A contender that fails ends its measure, and not the hour's other measures."""
    try:
        MEASURES[name](rounds)
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


def main() -> int:
    if sys.argv[2:] and sys.argv[1] in PROGRAMS and sys.argv[2].startswith("-"):
        return program(*sys.argv[1:])
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    known = f"{', '.join(MEASURES)}; {', '.join(PROGRAMS)}"
    parser.add_argument("names", nargs="*", metavar="NAME", help=known)
    parser.add_argument("--rounds", type=int, default=3, help="for the first group (default: 3)")
    options = parser.parse_intermixed_args()
    names = options.names or [n for n in (*MEASURES, *PROGRAMS) if n not in ("gpu", "soak")]
    if unknown := [name for name in names if name not in MEASURES | PROGRAMS]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {known}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if set(names) & MEASURES.keys() - WITHOUT_PEERS:
        require_namespaces()
        install_peers()
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    print(f"torch {version('torch')}; {cores} cores; load {load:.1f}", flush=True)
    failed = False
    with tempfile.NamedTemporaryFile("r") as table:
        os.environ[figures.TABLE] = table.name
        for name in names:
            start = time.monotonic()
            figures.collect(name)
            failed |= (program(name) if name in PROGRAMS else measure(name, options.rounds)) != 0
            print(f"({name} took {time.monotonic() - start:.0f} s)\n", flush=True)
        print(f"The targets\n{table.read()}", end="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
