"""What test scripts share: their notes, their hash, and deaths at chosen places."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch


class Notes:
    def __init__(self, folder, deaths=()):
        self.folder, self._deaths = Path(folder), [tuple(each) for each in deaths]

    def __call__(self, kind, **fields):
        line = json.dumps({"kind": kind, "replica": os.environ.get("PAFT_REPLICA"), **fields})
        with (self.folder / "notes.jsonl").open("a") as file:
            file.write(line + "\n")

    def may_die(self, place, step):
        marker = self.folder / f"died-{place}-{step}"
        if (place, step) in self._deaths and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def fingerprint(model):
    weights = (each.detach().reshape(-1).view(torch.uint8) for each in model.state_dict().values())
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest()[:12]
