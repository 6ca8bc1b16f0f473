"""Train a small model of bytes on Python's reference with Lightning.

pip install ".[lightning]"
paft run --replicas 3 --inject kill:replica=1,step=5 examples/lightning_fit.py --output fitted
"""

import argparse
from pydoc_data.topics import topics

import lightning
import torch
from lightning.pytorch import callbacks, loggers
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from paft.integrations.lightning import Strategy

CONTEXT = 8


class NextByte(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(16 * CONTEXT, 128), nn.GELU(), nn.Dropout(0.1)
        self.layers = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), *hidden, nn.Linear(128, 256)
        )

    def forward(self, windows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(windows[:, :-1]), windows[:, -1])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        self.log("loss", loss := self.forward(*batch), on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.forward(*batch), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


parser = argparse.ArgumentParser(description="Train a model of the next byte.")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--accumulation", type=int, default=1, help="microbatches on each replica")
parser.add_argument("--output", default="fitted", metavar="DIR", help="for logs and checkpoints")
options = parser.parse_args()

lightning.seed_everything(0)
windows = torch.tensor(list("".join(topics.values()).encode())).unfold(0, CONTEXT + 1, 50)
trainer = lightning.Trainer(
    strategy=Strategy(exact=True),
    devices=1,
    max_epochs=options.epochs,
    accumulate_grad_batches=options.accumulation,
    callbacks=[
        callbacks.ModelCheckpoint(monitor="val_loss"),
        callbacks.EarlyStopping("val_loss"),
    ],
    logger=loggers.CSVLogger(options.output),
    log_every_n_steps=2,
)
module = NextByte()
trainer.fit(
    module,
    DataLoader(TensorDataset(windows[1000:]), batch_size=256, shuffle=True),
    DataLoader(TensorDataset(windows[:1000]), batch_size=256),
)
trainer.save_checkpoint(f"{options.output}/last.ckpt")
