"""What a sharded model takes from a trainer's file stays as it is when that is written again."""

from types import SimpleNamespace

import pytest
import torch

from paft.integrations.lightning import shards as of_lightning
from paft.integrations.transformers import shards as of_transformers


def stepped(times):
    parameter = torch.nn.Parameter(torch.ones(3))
    optimizer, parameter.grad = torch.optim.Adam([parameter]), torch.ones(3)
    for _ in range(times):
        optimizer.step()
    return optimizer


def test_the_optimizer_of_a_trainers_folder(tmp_path):
    optimizer = stepped(0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    torch.save(stepped(1).state_dict(), tmp_path / "optimizer.pt")
    torch.save(schedule.state_dict(), tmp_path / "scheduler.pt")
    trainer = SimpleNamespace(optimizer=optimizer, lr_scheduler=schedule)
    of_transformers.load_optimizer(trainer, tmp_path)
    torch.save(stepped(2).state_dict(), tmp_path / "optimizer.pt")
    torch.testing.assert_close(optimizer.state_dict()["state"], stepped(1).state_dict()["state"])


@pytest.mark.parametrize("given", ["last.ckpt", ""], ids=["a file", "a folder"])
def test_the_best_score_of_lightnings_checkpoint(tmp_path, given):
    file = tmp_path / (given or "meta.pt")
    torch.save({"callbacks": {"saver": {"best": torch.tensor(1.0)}}}, file)
    checkpoint = of_lightning.read(tmp_path / given, weights_only=True)
    torch.save({"callbacks": {"saver": {"best": torch.tensor(2.0)}}}, file)
    assert checkpoint["callbacks"]["saver"]["best"] == 1
