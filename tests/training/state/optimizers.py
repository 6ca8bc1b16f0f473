"""Every optimizer of torch's that needs no closure, and odd ones of the kinds that people write."""

from collections import deque
from functools import partial

import torch
from torch import nn

from tests.training.state.zoo import Member

STOCK = [
    kind
    for kind in map(vars(torch.optim).get, torch.optim.__all__)
    if isinstance(kind, type) and kind not in (torch.optim.Optimizer, torch.optim.LBFGS)
]


class Nested(torch.optim.Optimizer):
    """Keeps other types than its parameters', at depth, and more outside its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.steps, self.recent = 0, deque(maxlen=2)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        self.state["calls"] = self.state.get("calls", 0) + 1
        for weight in self.param_groups[0]["params"]:
            fresh = {"master": [weight.float()], "signs": (torch.zeros(weight.shape).long(),)}
            held = self.state[weight].setdefault("held", {**fresh, "mode": "on"})
            held["signs"][0].add_(weight.grad.sign().long() * 257)
            self.recent.append(weight.grad.float().norm().item())
            rate = sum(self.recent) / self.steps / self.state["calls"] / len(held["mode"])
            weight.copy_(held["master"][0].sub_(held["signs"][0] * rate * 1e-5))


class Lookahead(torch.optim.Optimizer):
    """Shares its groups with the optimizer inside it, whose moments it does not show."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.inner = torch.optim.Adam(self.param_groups)
        self.param_groups = self.inner.param_groups
        self.slow = {weight: weight.detach().clone() for weight in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for weight, slow in self.slow.items():
            weight.copy_(slow.lerp_(weight, 0.5))
        self.param_groups[0]["lr"] *= 0.9


class Warming:
    """No Optimizer at all."""

    def __init__(self, parameters):
        self.inner, self.steps = torch.optim.Adam(parameters), 0
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

    def step(self):
        self.steps += 1
        self.inner.param_groups[0]["lr"] = 0.002 * self.steps
        self.inner.step()


def member(kind, dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False)).to(dtype)
    optimizer = kind(model.parameters(), **options)
    if kind is torch.optim.SparseAdam:
        optimizer.register_step_pre_hook(partial(make_sparse, model))
    return Member(model, lambda _: model(torch.randn(3, 4).to(dtype)).square().mean(), optimizer)


def make_sparse(model, *_):
    for parameter in model.parameters():
        parameter.grad = parameter.grad.to_sparse(1)


def accelerated(parameters):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare_optimizer(torch.optim.AdamW(parameters))


def members():
    stock = {kind.__name__: partial(member, kind) for kind in STOCK}
    halved = {f"{name}, bf16": partial(make, torch.bfloat16) for name, make in stock.items()}
    del halved["SparseAdam, bf16"]
    return {
        **stock,
        **halved,
        "SGD, momentum": partial(member, torch.optim.SGD, momentum=0.9, nesterov=True),
        "Adam, fused": partial(member, torch.optim.Adam, amsgrad=True, fused=True),
        "AdamW, tensor rate": partial(member, torch.optim.AdamW, lr=torch.tensor(0.01)),
        "nested": partial(member, Nested, torch.bfloat16),
        "lookahead": partial(member, Lookahead),
        "warming": partial(member, Warming),
        "accelerate": partial(member, accelerated),
    }
