"""Slots and GPUs, with described GPUs and a stand-in for nvidia-smi."""

import itertools
import sys

import pytest
import torch

from paft.fleet.messages import LaunchSettings
from paft.fleet.topology.layout import Layout
from paft.launch.host import devices, health
from paft.launch.options import LaunchError, Options


@pytest.fixture
def host(monkeypatch):
    def make(gpus, **flags):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        return devices.Devices(Options(LaunchSettings(Layout.from_flags(**flags)), ("a.py",)))

    return make


@pytest.mark.parametrize(
    ("listed", "found"), [("", []), ("-1", []), ("2, GPU-ab,-1,3", ["2", "GPU-ab"])]
)
def test_the_list_is_read_as_cuda_reads_it(monkeypatch, listed, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert devices.visible() == found


def test_a_spare_has_its_own_gpu_or_the_launch_is_refused(host):
    shape = {"replicas": 2, "replica_size": 2, "spares": 1}
    assert host("3,4,5,6,7", **shape).of([0, 4]) == ["3", "7"]
    with pytest.raises(LaunchError, match="5 slots, spares included, and 4 GPUs"):
        host("0,1,2,3", **shape)


def test_replicas_may_share_gpus_but_never_two_ranks_of_one(host):
    shared = host("0,1", replicas=2, replica_size=2, spares=1)
    assert shared.shared
    for slots in itertools.combinations(range(5), 2):
        assert sorted(shared.of(slots)) == ["0", "1"]


@pytest.mark.parametrize(("code", "said"), [(0, ""), (15, "cannot open GPU 3: 3 is lost")])
def test_a_gpu_that_has_vanished_fails_the_check(tmp_path, monkeypatch, capsys, code, said):
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "$2 is lost"; exit {code}\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setattr(torch.cuda, "is_available", bool)
    monkeypatch.setattr(health, "leave", sys.exit)
    with pytest.raises(SystemExit) as left:
        health.check(None)
    assert left.value.code == bool(code)
    assert said in capsys.readouterr().err
