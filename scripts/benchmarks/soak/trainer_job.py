"""The soak's model under transformers' Trainer, until a file tells it to stop."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainingArguments
from xxhash import xxh3_64_hexdigest

from paft.integrations.transformers import Trainer


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 4))

    def forward(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.net(inputs), labels)}


class Totals(TrainerCallback):
    """Training may forget an old mistake, but a sum over every step's loss does not."""

    def __init__(self, folder: Path, pause: float) -> None:
        self.steps, self.loss = 0, 0.0
        self._stop, self._pause = folder / "stop", pause

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.steps += 1
        control.should_training_stop |= self._stop.exists()
        time.sleep(self._pause)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.loss += given["logs"].get("loss", 0.0)


def main(folder: Path, steps: int, pause: float) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(256, 16)
    rows = zip(inputs, (inputs @ torch.randn(16, 4)).sin(), strict=True)
    model, totals = Model(), Totals(folder, pause)
    args = TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=4,
        max_steps=steps,
        lr_scheduler_type="constant",  # the undisturbed run has another max_steps
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(
        model,
        args,
        train_dataset=[{"inputs": each, "labels": labels} for each, labels in rows],
        callbacks=[totals],
        microbatches=4,
        checkpoint_dir=folder / "checkpoints",
        checkpoint_every=10,
        keep_every=50,
        exact=True,
    ).train()
    digest = xxh3_64_hexdigest(b"".join(p.detach().numpy().tobytes() for p in model.parameters()))
    note = {"rank": 0, "hash": digest, "steps": totals.steps, "loss": totals.loss}
    with (folder / "notes.jsonl").open("a") as notes:
        notes.write(json.dumps(note) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
