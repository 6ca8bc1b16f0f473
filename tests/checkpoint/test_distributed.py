"""Several ranks, as real processes."""

import math
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, PerRank, private
from paft.checkpoint.memory import copying
from paft.checkpoint.state.capture import flatten
from paft.checkpoint.store.format import CHUNK_BYTES
from tests.checkpoint.disks import flip_a_bit, steps_in, summary
from tests.checkpoint.ranks import on_ranks
from tests.checkpoint.states import Net, assert_same, frozen, train


def sharded(seed, layout):
    """A model with five rows in one layer, which no mesh here divides evenly."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5))
    if layout == "fsdp":
        fully_shard(model)
    elif layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard")))
    elif layout == "fsdp+tp":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        fully_shard(parallel.parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def save_in_each_layout(rank, url):
    with Checkpointer(url, overlap=True) as saver:
        for step, layout in enumerate(["fsdp", "hsdp", "fsdp+tp"]):
            state = sharded(step, layout)
            state["model"](torch.ones(2, 3)).square().sum().backward()
            state["optimizer"].step()
            saver.save(step, state)
            expected = frozen(state)
            saver.wait()
            assert_same(checkpoint.load(url, step), expected)
    restore_in(rank, url, "fsdp+tp")


def restore_in(rank, url, layout):
    for step in range(3):
        state = sharded(9, layout)
        assert Checkpointer(url).restore(state, step) == step
        assert_same(state, checkpoint.load(url, step))
        state["model"](torch.ones(2, 3)).sum().backward()
        state["optimizer"].step()


@pytest.mark.slow
def test_sharded_state_restores_onto_another_size_or_layout(tmp_path):
    on_ranks(4, save_in_each_layout, tmp_path)
    on_ranks(3, restore_in, tmp_path, "fsdp")
    restore_in(0, tmp_path, "plain")
    assert len({summary(tmp_path, step).raw_bytes for step in range(3)}) == 1


def capture_twice(rank):
    state, asked, locate = sharded(0, "fsdp"), [], private.local_offset
    private.local_offset = lambda tensor: asked.append(tensor.shape) or locate(tensor)
    first, second = flatten(state).layout, flatten(state).layout
    assert first == second
    assert [shard.offset[0] for shard in first.shards] == [4 * rank] * 2 + [3 * rank] * 2
    assert len(asked) == 4


def test_only_the_first_snapshot_asks_torch_where_a_shard_starts():
    """That takes as long as the tensor has rows, which spaced the snapshots of large models."""
    on_ranks(2, capture_twice)


def save_and_reduce_in_every_step(rank, url):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Net())
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    state["table"] = torch.randn(CHUNK_BYTES)
    with Checkpointer(url, keep=2, overlap=True) as saver:
        for step in range(1, 9):
            train(state)
            model.module.norm.running_mean += rank
            saver.save(step, state)
            dist.all_reduce(torch.ones(1))
        saver.wait()
        dist.barrier()
        if rank == 0:
            (path, *_) = url.glob("data/step-000000008*/*")
            flip_a_bit(path, 0)
        dist.barrier()
        with pytest.warns(UserWarning, match="step 8 .* is damaged"):
            assert saver.restore(state) == 7
        assert model.module.norm.running_mean.mean().round() >= rank
    wrapped = nn.parallel.DistributedDataParallel(Net())
    Checkpointer(url).restore({"model": wrapped}, 7)
    assert_same(wrapped, model)


def test_replicated_state_is_stored_once_with_the_work_shared(tmp_path):
    on_ranks(2, save_and_reduce_in_every_step, tmp_path)
    assert steps_in(tmp_path) == [7, 8] and not list(tmp_path.glob("uploads/**/step-*"))
    assert summary(tmp_path, 7).raw_bytes < 4.01 * CHUNK_BYTES
    sizes = [path.stat().st_size for path in tmp_path.glob("data/step-000000001*/*")]
    assert len(sizes) == 2 and max(sizes) < 1.1 * min(sizes)
    with pytest.warns(UserWarning, match=r"rank 0's are used: model/norm\.running_mean$"):
        assert Checkpointer(tmp_path).restore({"model": Net()}, 7) == 7


def stages(rank, seed):
    torch.manual_seed(seed + rank)
    return {
        "same keys": nn.Linear(2, 2),
        "other keys": nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2 + rank)}),
        "cursor": {"position": seed + rank, "epoch": seed},
        "marked": PerRank({"count": seed}),
        "equal": {"w": torch.full((3,), seed)},
    }


def save_and_restore_stages(rank, url):
    source, target = stages(rank, 0), stages(rank, 10)
    with Checkpointer(url) as saver:
        saver.save(1, source)
        assert saver.restore(target) == 1
        assert target.pop("marked").value == source.pop("marked").value
        assert_same(target, source)
        if rank == 1:
            source["same keys"] = nn.Linear(3, 3)
        with pytest.raises(CheckpointError, match=r"\[2, 2\] stored, \[3, 3\] here"):
            saver.restore(source)
        if rank == 1:
            with pytest.raises(CheckpointError, match="pickle"):
                saver.save(2, {"bad": object()})
        else:
            with pytest.raises(CheckpointError, match="rank 1 did not store its share"):
                saver.save(2, {}).result()
        saver.save(3, {})


def test_state_that_differs_by_rank_comes_back_at_its_own_size_only(tmp_path):
    on_ranks(2, save_and_restore_stages, tmp_path)
    assert steps_in(tmp_path) == [1, 3]
    for key, value in stages(0, 10).items():
        if key == "equal":
            assert Checkpointer(tmp_path).restore({key: value}, 1) == 1
            assert value["w"].tolist() == [0, 0, 0]
            continue
        with pytest.raises(CheckpointError, match=f"2 ranks .* on 1.* differs by rank: '{key}"):
            Checkpointer(tmp_path).restore({key: value}, 1)
    loaded, saved = checkpoint.load(tmp_path, 1), [frozen(stages(rank, 0)) for rank in range(2)]
    assert_same(loaded["other keys"], saved[0]["other keys"] | saved[1]["other keys"])
    assert_same(loaded["same keys"]["bias"], {r: saved[r]["same keys"]["bias"] for r in range(2)})
    assert loaded["cursor"] == {"position": {0: 0, 1: 1}, "epoch": 0}
    assert loaded["marked"] == {0: {"count": 0}, 1: {"count": 0}}


def spoil_a_shard_and_tear_a_copy(rank, url):
    state, written = sharded(0, "fsdp"), threading.Event()
    weight = state["model"][0].weight
    with Checkpointer(url, keep=1) as saver, torch.no_grad():
        for step in (1, 2, 3):
            saver.save(step, state)
            weight.to_local()[0] = math.nan if rank else 0
        saver.wait()
        copy = copying.copy_now
        copying.copy_now = lambda pairs: (not pairs or written.wait(60), copy(pairs))
        saved = saver.save(4, state, overlap=True)
        weight.mul_(2)
        written.set()
        assert "model/0.weight changed outside" in str(saved.exception())


def test_sharded_weights_are_watched_on_every_rank(tmp_path):
    on_ranks(2, spoil_a_shard_and_tear_a_copy, tmp_path)
    assert steps_in(tmp_path) == [1, 3]
