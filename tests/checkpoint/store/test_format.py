"""Stored checkpoints open for ever, and damaged or forged ones do no harm."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError
from paft.checkpoint.store import catalog, chunks
from paft.checkpoint.store.format import DELTA, PLANES, RAW, seal
from paft.checkpoint.store.storage import Storage
from tests.checkpoint.disks import flip_a_bit
from tests.checkpoint.states import assert_same, frozen

# Two ranks saved `sample(1)` and `sample(2)` here. It must never be written again.
FORMAT_1 = Path(__file__).parent / "format-1"


def sample(step):
    ramp = torch.arange(600)
    exact = (ramp * 7919 % 1009 - 500) / 64 + step * (ramp % 3) / 4096
    return {
        "tensors": {
            "float32": exact.view(20, 30),
            "bfloat16": (ramp % 61 + step * (ramp % 2)).to(torch.bfloat16),
            "int64": ramp * ramp - step,
            "complex64": torch.complex(exact, -exact),
            "bool": ramp % (2 + step) == 0,
            "unchanged": ramp.to(torch.float64),
            "two chunks": torch.arange(300_000).div(2**18, rounding_mode="floor").int() + step,
            "scalar": torch.tensor(float(step)),
            "empty": torch.zeros(0, 3),
        },
        "sharded": exact[:500].view(5, 100),
        "values": {
            1: (None, True, 1.5, float("inf"), 2**100, 1j, b"\xff", "é"),
            (2, "key"): [
                Counter(a=2),
                OrderedDict(b=1),
                defaultdict(int, c=3),
                {4},
                frozenset([5]),
            ],
            "other": [deque([6], 7), range(8), Path("/data"), np.float32(0.5), np.arange(3)],
            "torch": [torch.float16, torch.device("cpu"), torch.Size([9])],
        },
        "own": {rank: [rank, torch.tensor([rank, step])] for rank in range(2)},
    }


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "moved"))


def manifest_of(folder, step):
    (path,) = (folder / "manifests").glob(f"step-{step:09d}.*")
    return path


def data_of(folder, step):
    return max(folder.glob(f"data/step-{step:09d}.*/*"), key=lambda path: path.stat().st_size)


def forge(folder, change):
    path = manifest_of(folder, 2)
    manifest = json.loads(manifest_of(FORMAT_1, 2).read_bytes()[33:])
    change(manifest)
    path.write_bytes(seal(manifest))


@pytest.mark.parametrize("step", [1, 2])
def test_a_checkpoint_of_format_1_opens_from_a_new_place(copy, step):
    assert_same(checkpoint.load(copy, step), sample(step))
    state = {"tensors": {}, "sharded": torch.zeros(5, 100), "values": {}}
    assert Checkpointer(copy).restore(state, step) == step
    assert_same(state, {key: sample(step)[key] for key in state})


def test_the_sample_uses_every_codec():
    manifest = chunks.verify(Storage(FORMAT_1), catalog.find(Storage(FORMAT_1)))
    found = [chunk for t in manifest.tensors for piece in t.pieces for chunk in piece.chunks]
    assert {chunk.data.codec for chunk in found} == {RAW, PLANES, DELTA}


@pytest.mark.parametrize("part", [manifest_of, data_of])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: os.truncate(path, 20)])
def test_damage_to_the_newest_falls_back_aloud_unless_it_was_asked_for(copy, part, harm):
    harm(part(copy, 2))
    with pytest.warns(UserWarning, match=r"step 2 .* is damaged.*using step 1"):
        assert_same(checkpoint.load(copy), sample(1))
    state = {"tensors": sample(9)["tensors"], "sharded": torch.zeros(5, 100), "values": {}}
    before = frozen(state)
    with pytest.raises(CheckpointError, match=r"step 2 .* is damaged"):
        Checkpointer(copy).restore(state, step=2)
    assert_same(state, before)


def test_a_lost_base_is_an_error_and_never_a_start_from_zero(copy):
    data_of(copy, 1).unlink()
    with pytest.raises(CheckpointError, match=r"(?s)every checkpoint is damaged.*step 2.*step 1"):
        Checkpointer(copy).restore({"values": {}})


def test_a_step_that_is_not_there_lists_those_that_are():
    with pytest.raises(CheckpointError, match="no checkpoint of step 3; it has 2, 1"):
        checkpoint.load(FORMAT_1, 3)


def test_a_later_format_asks_for_an_upgrade_and_is_not_passed_over(copy):
    forge(copy, lambda manifest: manifest.update(format=2, tensors="anything"))
    with pytest.raises(CheckpointError, match=r"format 2.*upgrade"):
        checkpoint.load(copy)


def first_file(manifest):
    return next(iter(manifest["files"].values()))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: first_file(m).update(checkpoint="../../elsewhere"),
        lambda m: m["files"].update({"../../../x": first_file(m)}),
        lambda m: m["tensors"][0]["tensor"].update(shape=[1 << 40, 1 << 40]),
        lambda m: m["tensors"][0]["tensor"].update(dtype="load"),
        lambda m: m["tensors"][0]["pieces"][0].update(offset=[1, 0]),
        lambda m: m["entries"][0].update(value={"dtype": "load"}),
        lambda m: m["entries"][0].update(value={"eval": "1"}),
        lambda m: m["entries"][0].update(value={"numpy": ["O", "00" * 8]}),
        lambda m: m["entries"][0].update(value={"size": [1, "x"]}),
        lambda m: m.update(step=1),
    ],
)
def test_a_forged_manifest_is_refused(copy, change):
    forge(copy, change)
    with pytest.raises(CheckpointError, match="is damaged"):
        checkpoint.load(copy, 2)


def test_a_manifest_cannot_ask_for_more_than_the_host_has(copy, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1 << 20))
    with pytest.raises(CheckpointError, match="the limit is this host's memory"):
        checkpoint.load(copy)
    with pytest.raises(CheckpointError, match="the limit is this host's memory"):
        Checkpointer(copy).restore({"tensors": {}})


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.integers(0, 10**4), st.sampled_from([None, -1, 0, 3, 1 << 40, "", "x", [], {}, [[]], [7]])
)
def test_any_one_wrong_field_gives_a_value_or_a_checkpoint_error(copy, index, value):
    def change(manifest):
        spots = list(places(manifest))
        node, key = spots[index * 7919 % len(spots)]
        node[key] = value

    forge(copy, change)
    state = {"tensors": {}, "sharded": torch.zeros(5, 100), "values": {}}
    for read in (lambda: checkpoint.load(copy, 2), lambda: Checkpointer(copy).restore(state, 2)):
        try:
            assert read()
        except CheckpointError as error:
            assert str(error)


def test_listing_verifying_and_pruning_need_no_torch():
    code = (
        "import sys; from paft.checkpoint import service;"
        "from paft.checkpoint.store import catalog, chunks, retention;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
