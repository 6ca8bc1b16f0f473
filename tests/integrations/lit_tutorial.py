"""A script that uses Lightning's default logger as tutorials do."""

import json
import sys
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch import callbacks, loggers

from paft.integrations.lightning import Strategy
from tests.integrations import lit
from tests.notes import Notes, fingerprint


class Tutorial(lit.Classifier):
    def on_fit_start(self):
        self.writer = self.logger.experiment

    def validation_step(self, batch):
        self.log("hp_metric", 1.0 + abs(self.current_epoch - 1))  # the second epoch is the best

    def on_train_epoch_end(self):
        self.writer.add_scalar("own", self.current_epoch, self.global_step)


def main(dated=False, **_):
    lightning.seed_everything(0)
    module, logger = Tutorial(True, True, 0.03), loggers.TensorBoardLogger(".", log_graph=True)
    module.example_input_array, module.forward = torch.ones(1, 8), module.net.forward
    folder = f"saved-{time.time_ns()}" if dated else f"{logger.log_dir}/saved"
    saver = callbacks.ModelCheckpoint(folder, monitor="hp_metric")
    strategy = Strategy(exact=True, checkpoint_dir="stored", microbatches=2)
    trainer = lightning.Trainer(strategy=strategy, logger=logger, callbacks=saver, max_epochs=5)
    trainer.fit(module, lit.data(24, 0), lit.data(4, 1))
    if trainer.is_global_zero:
        best = Path(saver.best_model_path)
        Notes(".")("end", hash=fingerprint(module), best=best.name, exists=best.exists())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
