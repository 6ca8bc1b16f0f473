"""Runs a script undisturbed, then under seeded random faults, and compares weights and samples.

Both runs use exact=True and a temporary checkpoint folder. Whatever else the script writes, it
writes in both. Exit code: 0 if they agree, 1 if they differ, 2 if a run fails.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import NoReturn

from paft import events

PHASES = ("forward", "backward", "reduce", "vote", "commit", "optimizer")
FAULTS = {  # and how often each is drawn
    "kill:replica={replica}": 6,
    "kill:replica=leader": 2,
    "kill:replica=all": 2,
    "freeze:replica={replica}": 1,
    "raise:replica={replica}": 1,
    "cut:replica={replica}": 1,
    "kill:coordinator": 1,
}
ADVICE = {
    "samples": "Loading must depend only on the sample's index and the global random generators.",
    "weights": "Is all that changes from step to step in Job(state=...), is the model made from "
    "a fixed seed, and are the kernels deterministic?",
}

Record = dict[str, dict[int, set[tuple[str, str]]]]  # by kind and step: ranks with their hashes


def draw(seed: int, count: int, steps: int, replicas: int) -> list[str]:
    """At most one fault a step, and none in the first, when there is nothing to lose yet."""
    dice = Random(seed)
    faults = []
    for step in sorted(dice.sample(range(2, steps + 1), min(count, steps - 1))):
        (fault,) = dice.choices(list(FAULTS), list(FAULTS.values()))
        what = fault.format(replica=dice.randrange(replicas))
        faults.append(f"{what},step={step},phase={dice.choice(PHASES)},seed={seed}")
    return faults


def run(folder: Path, flags: list[str], script: list[str]) -> Record:
    paths = [str(Path(__file__).parent / "preload"), os.environ.get("PYTHONPATH")]
    extra = {"PAFT_CHAOS_DIR": str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    own = ["--run-dir", str(folder), "--preload", "chaos_witness"]
    words = [sys.executable, "-m", "paft", "run", *own, *flags, *script]
    if code := subprocess.call(words, env=os.environ | extra):
        give_up(f"the {folder.name} run failed with exit code {code}; its logs are in {folder}")
    record: Record = {kind: defaultdict(set) for kind in ADVICE}
    (folder / "witness.jsonl").touch()
    with (folder / "witness.jsonl").open() as lines:
        for kind, step, rank, value in map(json.loads, lines):
            record[kind][step].add((rank, value))
    return record


def give_up(text: str) -> NoReturn:
    print(f"chaos: {text}", file=sys.stderr)
    sys.exit(2)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="decides the faults (0)")
    parser.add_argument("--faults", type=int, default=10, help="at most one a step (10)")
    parser.add_argument("--replicas", type=int, default=3, help="of the disturbed run (3)")
    parser.add_argument("--replica-size", type=int, default=1, help="ranks in each (1)")
    parser.add_argument("script", help="a training script that uses paft.Job")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="its arguments")
    options = parser.parse_args()
    for name, least in ("seed", 0), ("faults", 1), ("replicas", 2), ("replica_size", 1):
        if getattr(options, name) < least:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    if not Path(options.script).is_file():
        parser.error(f"there is no script {options.script!r}")
    return options


def main() -> None:
    options = parse()
    script, size = [options.script, *options.arguments], f"--replica-size={options.replica_size}"
    folder = Path(tempfile.mkdtemp(prefix="paft-chaos-"))

    print("chaos: the undisturbed run", flush=True)
    calm = run(folder / "undisturbed", [size], script)
    steps = max(calm["weights"], default=0)
    if steps < 2:
        give_up(f"the script took {steps} steps of a paft.Job, and faults need at least 2")

    faults = draw(options.seed, options.faults, steps, options.replicas)
    print(f"chaos: the run with {len(faults)} faults (--seed {options.seed})", flush=True)
    # With every replica required, each fault is followed by a heal, however short the run is.
    flags = [size, f"--replicas={options.replicas}", f"--min-replicas={options.replicas}"]
    rough = run(folder / "disturbed", flags + [f"--inject={fault}" for fault in faults], script)
    fired = sum(isinstance(event, events.Injected) for event in events.read(folder / "disturbed"))

    differing = False
    for kind, advice in ADVICE.items():
        ours, theirs = calm[kind], rough[kind]
        odd = [step for step in range(1, steps + 1) if ours[step] != theirs[step]]
        verdict = f"DIFFER from step {odd[0]}. {advice}" if odd else f"agree in all {steps} steps"
        print(f"chaos: after {fired} faults, the {kind} {verdict}")
        differing |= bool(odd)
    if differing:
        print(f"chaos: the logs are in {folder}")
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
