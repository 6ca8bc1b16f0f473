"""An optimizer whose moments are a subclass of `Tensor`, as torchao's 8-bit AdamW has."""

import pytest
import torch

from paft import checkpoint
from paft.checkpoint.internal import Changes, flatten, image


class Packed(torch.Tensor):
    def __new__(cls, codes, scale, levels):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, levels):
        self.codes, self.scale, self.levels = codes, scale, levels

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.levels

    @staticmethod
    def __tensor_unflatten__(parts, levels, *_):
        return Packed(parts["codes"], parts["scale"], levels)

    @classmethod
    def __torch_dispatch__(cls, function, *_):
        raise NotImplementedError(function)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            zeros = Packed(torch.zeros_like(p, dtype=torch.int8), torch.zeros(()), 100)
            held = self.state[p].setdefault("exp_avg", zeros)
            moment = 0.9 * held.codes * held.scale + p.grad
            held.scale.copy_(moment.abs().max() / held.levels)
            held.codes.copy_((moment / held.scale).round())
            p -= 0.1 * held.codes * held.scale


def made(steps):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2)
    return trained({"model": model, "optimizer": Momentum(model.parameters())}, steps)


def trained(state, steps):
    for _ in range(steps):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(3.0)).square().sum().backward()
        state["optimizer"].step()
    return state


def through_storage(folder, stored, state):
    with checkpoint.Checkpointer(folder) as checkpointer:
        checkpointer.save(1, stored)
        checkpointer.wait()
        checkpointer.restore(state)


def test_it_goes_on_from_a_checkpoint_and_from_a_peer(tmp_path):
    through_storage(tmp_path, made(2), resumed := made(0))
    header, tensors = image.capture(made(2))
    incoming = image.Incoming(header, healed := made(1))
    for target, tensor in zip(incoming.tensors, tensors, strict=True):
        target.copy_(tensor)
    incoming.apply()
    for state in resumed, healed:
        assert torch.equal(trained(state, 2)["model"].weight, made(4)["model"].weight)


def test_the_parts_are_not_copied_before_the_next_update():
    assert set(flatten(made(1)).changes) == {Changes.AT_STEP}


def test_a_stored_name_must_be_that_of_a_tensors_class(tmp_path, monkeypatch):
    stored, state = made(1), made(0)
    monkeypatch.setitem(globals(), "Packed", dict)
    with pytest.raises(checkpoint.CheckpointError, match="has imported no such class of tensor"):
        through_storage(tmp_path, stored, state)
