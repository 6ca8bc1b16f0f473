"""Common ways to train, as one job: each recipe has its own model, and all must end alike."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import paft
from tests.training.train import fingerprint

STEPS = 8


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Linear(8, 8).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))

    def forward(self, inputs):
        return self.backbone(inputs) + self.adapter(inputs)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 8))


def main(folder):
    torch.manual_seed(0)
    vision = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
    models = {
        "vision": vision.to(memory_format=torch.channels_last),
        "adapters": Adapted(),
        "generator": mlp(),
        "critic": mlp(),
        "scaled": mlp(),
        "recomputed": mlp(),
        "compiled": torch.compile(mlp(), backend="aot_eager"),
        "policy": mlp(),
    }
    optimizers = {name: torch.optim.AdamW(m.parameters(), 0.01) for name, m in models.items()}
    optimizers["critic"] = torch.optim.SGD(models["critic"].parameters(), 0.01, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=2)
    average = torch.optim.swa_utils.AveragedModel(models["policy"]).requires_grad_(False)
    scales = []

    def batch(index):
        inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(index))  # a stream
        models["vision"](torch.randn(2, 3, 6, 6)).square().mean().backward()
        models["adapters"](inputs).square().mean().backward()
        models["compiled"](inputs).square().mean().backward()
        for reentrant in (False, True):
            leaf = inputs.clone().requires_grad_()
            checkpoint(models["recomputed"], leaf, use_reentrant=reentrant).mean().backward()
        with torch.autocast("cpu", torch.float16):
            loss = models["scaled"](inputs).square().mean()
        scaler.scale(loss).backward()
        fake = models["generator"](inputs)
        models["critic"].requires_grad_(True)
        (models["critic"](fake.detach()).mean() - models["critic"](inputs).mean()).backward()
        models["critic"].requires_grad_(False)
        (-models["critic"](fake).mean()).backward()
        policy = torch.distributions.Categorical(logits=models["policy"](inputs))
        action = policy.sample()  # a rollout
        (-policy.log_prob(action) * (action == 3)).mean().backward()

    state = {"scaler": scaler, "average": average}
    with paft.Job(models, optimizers, 4, state=state, exact=True, snapshot_every=1) as job:
        for step in job.steps(STEPS):
            average.update_parameters(models["policy"])
            for index in step:
                batch(index)
            for name, optimizer in optimizers.items():
                scaler.step(optimizer) if name == "scaled" else optimizer.step()
            scaler.update()
            scales.append(scaler.get_scale())
    result = {name: fingerprint(model) for name, model in (models | {"average": average}).items()}
    result["scale"] = scaler.get_scale()
    if job.is_leader:
        Path(folder, "result.json").write_text(json.dumps(result))
    return result, scales


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
