"""Runs training scripts as real jobs, and reads what they leave behind."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

from paft import events

ROOT = Path(__file__).parent.parent
TRAIN = ROOT / "tests" / "training" / "train.py"
TIMEOUT = 240


@dataclass
class Run:
    folder: Path
    code: int
    output: str

    def events(self, kind):
        return [event for event in events.read(self.folder / "run") if isinstance(event, kind)]

    def records(self, kind):
        """What the script wrote with `note`, in the order of writing."""
        path = self.folder / "notes.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [record for record in map(json.loads, lines) if record["kind"] == kind]

    @property
    def weights(self):
        return torch.load(self.folder / "weights.pt")

    @property
    def hash(self):
        """That of the final state, which every replica that left the loop must share."""
        (only,) = {record["hash"] for record in self.records("end")}
        return only

    @property
    def losses(self):
        return self.events(events.ReplicaLost)

    @property
    def rollbacks(self):
        return [began for began in self.events(events.Began) if began.rollback]


def command(folder, *, replicas=None, inject=(), flags=(), script=TRAIN, **options):
    """`paft run` on a script, which gets its folder and `options` as one JSON argument."""
    words = [sys.executable, "-m", "paft", "run", "--run-dir", str(folder / "run"), *flags]
    words += ["--replicas", str(replicas)] if replicas else []
    for fault in inject:
        words += ["--inject", fault]
    return [*words, *script_words(folder, script, **options)]


def script_words(folder, script=TRAIN, **options):
    folder.mkdir(parents=True, exist_ok=True)
    return [str(script), json.dumps({"folder": str(folder), **options})]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **extra}


def start(words, folder, **extra):
    return subprocess.Popen(
        words,
        cwd=folder,
        env=environment(**extra),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, folder, code=0):
    try:
        output, _ = process.communicate(timeout=TIMEOUT)
    except subprocess.TimeoutExpired:
        process.kill()
        output = f"{process.communicate()[0]}\n(timed out)"
    assert code is None or process.returncode == code, output
    return Run(folder, process.returncode, output)


def run(folder, *, code=0, **arguments):
    return finish(start(command(folder, **arguments), folder), folder, code)
