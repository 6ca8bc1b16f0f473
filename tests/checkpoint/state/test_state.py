"""Whatever a state holds comes back as it was."""

import copy
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError
from paft.checkpoint.state.layout import DTYPES
from tests.checkpoint.disks import steps_in, summary
from tests.checkpoint.states import Net, assert_same, frozen, train, training


def carry(url, source, target, **options):
    with Checkpointer(url, **options) as saver:
        saver.save(1, source)
    with Checkpointer(url, **options) as saver:
        assert saver.restore(target) == 1


def round_trip(url, values):
    restored = {}
    carry(url, {"values": values}, {"values": restored})
    assert_same(restored, values)
    assert_same(checkpoint.load(url)["values"], values)


def noise(shape, dtype, seed=0):
    """Every bit pattern, NaNs with payloads among them."""
    generator = torch.Generator().manual_seed(seed)
    count = torch.Size(shape).numel()
    raw = torch.randint(2 if dtype is torch.bool else 256, (count + 1, 16), generator=generator)
    return raw.to(torch.uint8).flatten().view(dtype)[:count].view(shape)


def test_saving_an_optimizer_that_has_not_stepped_leaves_training_unchanged(url):
    saved, restored, undisturbed = training(), training(1, steps=1), training()
    carry(url, saved, restored)
    assert not saved["optimizer"].state and not restored["optimizer"].state
    for state in (saved, restored, undisturbed):
        train(state, 2)
    assert_same(saved, undisturbed)
    assert_same(restored, undisturbed)


@pytest.mark.parametrize("gradients_attached", [False, True])
def test_moments_are_restored_into_an_optimizer_that_has_not_stepped(url, gradients_attached):
    source, target = training(steps=3), training(1)
    if gradients_attached:
        target["model"](torch.arange(5)).sum().backward()
    carry(url, source, target)
    assert_same(target, source)
    assert type(target["scheduler"].milestones) is Counter
    train(source, 2), train(target, 2)
    assert_same(target, source)


@pytest.mark.parametrize("name", ["SGD", "Adafactor", "NAdam", "RMSprop", "Adagrad", "LBFGS"])
def test_other_optimizers_resume_exactly(url, name):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(4, 3)
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(name, {})
        return {"model": model, "opt": getattr(torch.optim, name)(model.parameters(), **options)}

    def step(state):
        def closure():
            state["opt"].zero_grad()
            loss = state["model"](torch.eye(4)).pow(4).sum()
            loss.backward()
            return loss

        state["opt"].step(closure)

    source, target = build(0), build(1)
    step(source)
    carry(url, source, target, overlap=True)
    step(source), step(target)
    assert_same(target, source)


@pytest.mark.parametrize("steps", [0, 1])
def test_moments_follow_their_parameter_when_the_order_changes(url, steps):
    def build(*groups, steps=1):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        optimizer = torch.optim.Adam([{"params": [model[n].weight for n in g]} for g in groups])
        for _ in range(steps):
            model(torch.eye(2)).square().sum().backward()
            optimizer.step()
        return {"optimizer": optimizer, "model": model}

    def moments(state):
        return [state["optimizer"].state[layer.weight] for layer in state["model"]]

    source, target = build([0, 1], [2]), build([1, 0], [2], steps=steps)
    carry(url, source, target)
    assert_same(moments(target), moments(source))
    with pytest.raises(CheckpointError, match=r"model/1\.weight is stored in group 0, but not"):
        carry(url, source, build([0, 2], [1]))


@pytest.mark.parametrize("order", [("ema", "model"), ("model", "ema")])
def test_a_dict_that_still_aliases_the_model_does_not_overwrite_it(url, order):
    source = {"model": nn.Linear(2, 2), "ema": dict(nn.Linear(2, 2).state_dict())}
    model = nn.Linear(2, 2)
    target = {"model": model, "ema": dict(model.state_dict())}
    carry(url, source, {key: target[key] for key in order})
    assert_same(target, source)


def test_wide_moments_of_narrow_parameters_are_not_rounded(url):
    def build():
        model = nn.Linear(3, 3, bias=False, dtype=torch.bfloat16)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}

    source, target = build(), build()
    source["optimizer"].state[source["model"].weight]["momentum_buffer"] = torch.rand(3, 3)
    carry(url, source, target)
    assert_same(target, source)


def test_tied_embeddings_are_stored_once_and_stay_tied(url):
    source, target = Net(), Net()
    carry(url, {"model": source}, {"model": target})
    assert_same(target, source)
    assert target.head.weight is target.embed.weight
    total = sum(tensor.nbytes for tensor in source.state_dict().values())
    assert summary(url).raw_bytes == total - source.head.weight.nbytes
    loaded = checkpoint.load(url)["model"]
    assert loaded["head.weight"] is loaded["embed.weight"]

    untied = Net()
    untied.head = nn.Linear(8, 5, bias=False)
    carry(url, {"model": source}, {"model": untied})
    assert_same(untied, source)


def test_strided_tensors_keep_their_values_and_their_targets_keep_their_strides(url):
    def views(seed):
        block = noise((4, 3, 6, 6), torch.float32, seed)
        return {
            "channels_last": block.contiguous(memory_format=torch.channels_last),
            "transposed": block[0, 0].clone().T,
            "sliced": block[1:, :, ::2],
            "column": block[0, 0, :1, 2],
            "expanded": block[0, 1, 0].clone().expand(3, 6),
            "inference": torch.inference_mode()(torch.clone)(block[0, 2]),
            "conjugate": torch.full((3,), seed + 1j).conj(),
        }

    source, target = views(0), views(1)
    before = dict(target)
    carry(url, {"views": source}, {"views": target})
    assert_same(target, source)
    assert all(target[key] is before[key] for key in ("channels_last", "transposed", "sliced"))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_and_degenerate_shape_keeps_its_bits(url):
    dtypes = [getattr(torch, name) for name in DTYPES]
    shapes = [(), (0,), (3, 0, 2), (700,)]
    values = {(str(d), shape): noise(shape, d) for d in dtypes for shape in shapes}
    round_trip(url, values | {"nan": torch.tensor([float("nan"), -0.0, float("inf")])})


def test_python_values_keep_their_types(url):
    round_trip(
        url,
        {
            1: torch.ones(1),
            "1": torch.zeros(1),
            (1, "a"): (None, True, 1.0, -0.0, float("inf"), float("nan"), 2**200, 1 - 2j),
            None: [b"\x00\xff", "snow ☃", [], (), {}, {"tensor": "not one"}],
            "../../etc": {"a/b": torch.ones(2), "a": {"b": torch.zeros(2)}},
            "kinds": [Counter({30: 2}), OrderedDict(b=1, a=2), {1, "a"}, frozenset([2])],
            "more": [deque([1.5], 4), defaultdict(list, a=[1]), range(1, 9, 2), Path("/data")],
            "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
            "numpy": [np.float64(0.1), np.int8(-3), np.True_, np.arange(6).reshape(2, 3).T[::-1]],
            "generators": [random.Random(0).getstate(), np.random.RandomState(0).get_state()],
            "pcg": np.random.default_rng(0).bit_generator.state,
        },
    )


keys = st.none() | st.integers() | st.text(max_size=3) | st.tuples(st.integers(), st.binary())
tensors = st.builds(
    noise,
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
    st.integers(0, 9),
)
nested = st.recursive(
    keys | st.floats() | st.booleans() | tensors,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
@given(source=st.dictionaries(keys, nested), target=st.dictionaries(keys, nested))
def test_any_nested_state_replaces_any_other(url, source, target):
    target = copy.deepcopy(target)
    carry(url, {"values": source}, {"values": target}, keep=1)
    assert_same(target, source)


def test_nested_objects_are_loaded_where_they_are(url):
    def build(seed, steps):
        inner = training(seed, steps)
        models = {"a": inner["model"], "b": nn.Linear(2, 2)}
        return {"model": models, "others": [inner["optimizer"], inner["scheduler"]], "epoch": seed}

    source, target = build(0, 2), build(1, 0)
    model, optimizer = target["model"]["a"], target["others"][0]
    carry(url, source, target)
    assert_same(target, source)
    assert target["model"]["a"] is model and target["others"][0] is optimizer


def test_extra_state_load_hooks_and_lazy_modules_are_served(url):
    class Counting(nn.Module):
        def __init__(self, linear, calls):
            super().__init__()
            self.linear, self.calls = linear, calls

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    source, target = Counting(nn.Linear(3, 2), 5), Counting(nn.LazyLinear(2), 0)
    carry(url, {"model": source}, {"model": target})
    assert_same(target, source)
    hooked, loads = nn.Linear(3, 2), []
    hooked.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    carry(url, {"model": source.linear}, {"model": hooked})
    assert loads == [1]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), r"'extra/deep/1'.*_thread\.lock would need pickle"),
        (np.array([None]), r"'extra/deep/1'.*numpy\.ndarray"),
        (torch.eye(2).to_sparse(), r"'extra/deep/1'.*to_dense"),
        (torch.empty(2, device="meta"), r"'extra/deep/1'.*no values yet"),
        ("\udc80", r"'extra/deep/1'.*not valid Unicode"),
    ],
)
def test_what_cannot_be_stored_is_named_at_save(url, value, message):
    with Checkpointer(url) as saver, pytest.raises(CheckpointError, match=message):
        saver.save(1, {"extra": {"deep": [0, value]}})
    assert steps_in(url) == []


def test_keys_match_with_and_without_torch_compile(url):
    compiled, plain = torch.compile(Net(), backend="eager"), Net()
    carry(url, {"model": compiled}, {"model": plain})
    assert_same(plain, compiled._orig_mod)
    assert list(checkpoint.load(url)["model"]) == list(plain.state_dict())
    partly = Net()
    partly.norm = torch.compile(partly.norm, backend="eager")
    carry(url, {"model": plain}, {"model": partly})
    assert_same(partly.embed, plain.embed)


def test_a_child_that_is_merely_called_module_keeps_its_name(url):
    model = nn.ModuleDict({"module": nn.Linear(1, 1)})
    carry(url, {"model": model}, {"model": model})
    assert list(checkpoint.load(url)["model"]) == ["module.weight", "module.bias"]


def test_another_architecture_is_refused_by_key_and_shape_and_left_untouched(url):
    source, target = training(steps=1), training(1, width=4)
    source["model"].old, target["model"].new = nn.Linear(1, 2), nn.Linear(3, 1)
    target["absent"] = {}
    before = frozen(target)
    with pytest.raises(CheckpointError) as caught:
        carry(url, source, target)
    for line in (
        "model/embed.weight: [5, 8] stored, [5, 4] here",
        "model/old.weight: [2, 1] stored, none here",
        "model/new.weight: not stored, [1, 3] here",
        "optimizer/state/0/exp_avg: [5, 8] stored, [5, 4] here",
        "'absent' is not stored",
    ):
        assert line in str(caught.value)
    assert_same(target, before)


def test_a_tensor_that_is_an_entry_is_loaded_in_place_or_refused(url):
    weight = torch.zeros(3, dtype=torch.float64)
    carry(url, {"w": torch.ones(3)}, {"w": weight})
    assert weight.tolist() == [1, 1, 1]
    with pytest.raises(CheckpointError, match=r"w: \[4\] stored, \[3\] here"):
        carry(url, {"w": torch.ones(4)}, {"w": weight})


def test_some_entries_can_be_restored_alone_and_into_another_dtype(url):
    source, target = training(steps=1), Net().to(torch.bfloat16)
    carry(url, source, {"model": target})
    assert_same(target, source["model"].to(torch.bfloat16))


def test_gradients_are_stored_on_request(url):
    source, target = training(steps=1), training(1, steps=1)
    source["model"].norm.bias.grad = None
    carry(url, source, target, gradients=True)
    expected = {key: parameter.grad for key, parameter in source["model"].named_parameters()}
    assert_same({key: p.grad for key, p in target["model"].named_parameters()}, expected)
    assert_same(checkpoint.load(url)["gradients"], {"model": expected})
