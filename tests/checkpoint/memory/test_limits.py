"""Memory limits, from described cgroups."""

import pytest
import torch

from paft.checkpoint import Checkpointer, CheckpointError
from paft.checkpoint.memory import limits

MIB = 1 << 20


def v2(most):
    stat = f"anon 1\nactive_file {2 * MIB}\ninactive_file {2 * MIB}\nslab_reclaimable {MIB}\n"
    return {"memory.max": most, "memory.current": 45 * MIB, "memory.stat": stat}


def v1(most):
    stat = f"active_file 0\ntotal_active_file {2 * MIB}\ntotal_inactive_file {3 * MIB}\n"
    return {"memory.limit_in_bytes": most, "memory.usage_in_bytes": 45 * MIB, "memory.stat": stat}


@pytest.fixture
def describe(tmp_path, monkeypatch):
    def write(own, groups):
        monkeypatch.setattr(limits, "_ROOT", tmp_path / "cgroup")
        monkeypatch.setattr(limits, "_OWN", tmp_path / "own")
        (tmp_path / "own").write_text(own)
        for name, files in groups.items():
            (tmp_path / "cgroup" / name).mkdir(parents=True, exist_ok=True)
            for file, text in files.items():
                (tmp_path / "cgroup" / name / file).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("own", "groups"),
    [
        ("0::/\n", {"": v2(50 * MIB)}),
        ("0::/job/step\n", {"job": v2(50 * MIB), "job/step": v2("max")}),
        ("0::/job/step\n", {"job": v2(90 * MIB), "job/step": v2(50 * MIB)}),
        ("5:memory:/job\n4:cpu:/a:b\n0::/job\n", {"memory/job": v1(50 * MIB), "memory": v1(2**63)}),
        ("3:cpu,memory:/docker/abc\n", {"memory": v1(50 * MIB)}),
    ],
    ids=["v2 container", "v2 parent", "v2 tightest", "v1 beside v2", "v1 container"],
)
def test_the_tightest_limit_counts_and_caches_are_free(describe, own, groups):
    describe(own, groups)
    assert (limits.free(), limits.total()) == ((10 * MIB, "its cgroup"), (50 * MIB, "its cgroup"))


@pytest.mark.parametrize("groups", [{}, {"": v2("max")}, {"memory": v1(2**63)}])
def test_without_a_limit_the_host_counts(describe, groups):
    describe("5:memory:/\n0::/\n", groups)
    assert limits.free().whose == limits.total().whose == "this host"


def test_a_save_that_would_be_killed_fails_with_the_sizes(describe, tmp_path):
    describe("0::/\n", {"": v2(50 * MIB)})
    with (
        pytest.raises(CheckpointError, match=r"needs 17 MiB .*its cgroup has 10 MiB free"),
        Checkpointer(tmp_path / "checkpoints") as saver,
    ):
        saver.save(1, {"weights": torch.zeros(4 * MIB)}).result()
