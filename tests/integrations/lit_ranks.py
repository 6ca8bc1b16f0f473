"""Fits on Lightning with several ranks, one after another, listed in one JSON argument."""

import csv
import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks, loggers, strategies
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import paft
from paft.integrations.lightning import Strategy
from tests.integrations import forked, lit
from tests.notes import Notes


class Synced(lit.Classifier):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("samples", float(len(logits)), on_epoch=True, reduce_fx="sum", sync_dist=True)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return {"loss": loss, "index": batch_idx}

    def validation_step(self, batch):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.logger.log_metrics({"alone": self.current_epoch}, step=self.global_step)


class Sharded(Synced):
    def configure_model(self):
        if self.device_mesh["tensor_parallel"].size() > 1:
            plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
            self.net[3].register_parameter("bias", None)
            parallel.parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)
        for part in self.net[0], self.net:
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def fit(folder, job, kind="fsdp", noisy=False, resume=None, deaths=(), **settings):
    folder.mkdir(exist_ok=True)
    lightning.seed_everything(0, verbose=False)
    module = (Synced if kind == "ddp" else Sharded)(noisy, False, 0.03)
    if settings.get("sync_batchnorm"):
        module.net.append(nn.BatchNorm1d(3))
    tensor = 2 if kind == "tp" else 1
    if job is not None:
        strategy = Strategy(tensor_parallel_size=tensor, **job)
    elif kind == "ddp":
        strategy = "ddp"
    else:
        strategy = strategies.ModelParallelStrategy(4 // tensor, tensor)
    saver = callbacks.ModelCheckpoint(monitor="val_loss", filename="{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=4 if job is None else "auto",
        callbacks=[lit.Watch(Notes(folder, deaths)), saver],
        logger=loggers.CSVLogger(folder, version=0),
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=1,
        enable_model_summary=False,
        enable_progress_bar=False,
        **{"gradient_clip_val": 0.5} | settings,
    )
    trainer.fit(module, lit.data(75, 0), lit.data(16, 1), ckpt_path=resume)
    module.cpu()  # as another call of the trainer's would
    whole = {
        name: each.full_tensor() if hasattr(each, "full_tensor") else each
        for name, each in module.state_dict().items()
    }
    if trainer.is_global_zero:
        with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
            rows = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
        best = Path(saver.best_model_path).name
        torch.save({"weights": whole, "rows": rows, "best": best}, folder / "end.pt")


def main(folder, fits, job=None):
    def fit_all():
        for name, options in fits.items():
            try:
                fit(Path(folder, name), job, **options)
            except paft.JobError as error:
                Notes(folder)("refused", name=name, text=str(error))

    forked.run(4, fit_all) if job is None else fit_all()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
