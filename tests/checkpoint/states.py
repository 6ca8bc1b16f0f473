"""Small models and comparisons that the checkpoint tests share."""

import math
from collections import deque

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.embed = nn.Embedding(5, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 5, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def training(seed=0, steps=0, width=8):
    torch.manual_seed(seed)
    model = Net(width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    train(state, steps)
    return state


def train(state, steps=1):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(5)).square().mean().backward()
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step()


def frozen(value):
    """A deep copy in which objects are replaced by their state."""
    if hasattr(value, "state_dict"):
        return frozen(dict(value.state_dict()))
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if type(value) is dict:
        return {key: frozen(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(frozen, value))
    return value


def bits(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected):
    """Equal in type, shape and every bit."""
    _same(frozen(actual), frozen(expected), "state")


def _same(a, b, path):
    assert type(a) is type(b), path
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), path
        assert bits(a) == bits(b), path
    elif isinstance(a, np.ndarray):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), path
    elif isinstance(a, dict):
        assert {(type(key), key) for key in a} == {(type(key), key) for key in b}, path
        for key in a:
            _same(a[key], b[key], f"{path}/{key}")
    elif isinstance(a, list | tuple | deque):
        assert len(a) == len(b), path
        for index, pair in enumerate(zip(a, b, strict=True)):
            _same(*pair, f"{path}/{index}")
    elif isinstance(a, float):
        assert repr(a) == repr(b) and math.copysign(1, a) == math.copysign(1, b), path
    else:
        assert a == b, path
