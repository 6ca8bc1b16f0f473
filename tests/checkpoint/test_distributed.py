"""Several ranks, as real processes."""

import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, PerRank, timing
from paft.checkpoint.errors import DamagedError, StorageError
from paft.checkpoint.group import ReplicaRanks
from paft.checkpoint.memory import staging
from paft.checkpoint.read import reader
from paft.checkpoint.read.restoration import Target
from paft.checkpoint.state.layout import Shard, StateLayout, TensorInfo
from paft.checkpoint.store import catalog, chunks
from paft.checkpoint.store.format import CHUNK_BYTES, Branch, Name
from paft.checkpoint.store.retention import Retention
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write import exchange
from paft.checkpoint.write.saver import Save, Saver, WriterSettings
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


def test_sharded_state_restores_onto_another_size_or_layout(tmp_path):
    on_ranks(4, save_in_each_layout, tmp_path)
    on_ranks(3, restore_in, tmp_path, "fsdp")
    restore_in(0, tmp_path, "plain")
    assert len({summary(tmp_path, step).raw_bytes for step in range(3)}) == 1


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
    assert steps_in(tmp_path) == [7, 8] and not list((tmp_path / "uploads").iterdir())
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


def save_on_one_rank_and_then_on_all(rank, folder):
    timing.ALONE_PATIENCE = 0.1
    state, total = {"w": torch.full((2,), float(rank))}, torch.ones(1)
    stale = dist.PrefixStore("paft/save/1", dist.group.WORLD.get_group_store())
    stale.set("question/1", "of an earlier attempt")
    with Checkpointer(folder / "alone") as saver:
        assert saver.restore(state) is None
        if rank == 0:
            with pytest.raises(CheckpointError, match=r"rank 1 to call save.*rank-0-alone"):
                saver.save(1, state).result()
        dist.all_reduce(total)
        timing.ALONE_PATIENCE = 120
        saver.save(2, state)

    with Checkpointer(folder / "late") as saver:
        for turn in range(2):
            if rank == turn:
                saver.save(1, state)
            dist.all_reduce(total)

    if rank == 0:
        timing.PEER_PATIENCE = 0.1
        with pytest.raises(CheckpointError, match="rank 1 to call restore"):
            Checkpointer(folder / "late").restore(state)
    dist.all_reduce(total)
    assert total.item() == 16


def test_a_call_that_only_some_ranks_make_meets_none_of_the_scripts_collectives(tmp_path):
    on_ranks(2, save_on_one_rank_and_then_on_all, tmp_path)
    assert (steps_in(tmp_path / "alone"), steps_in(tmp_path / "late")) == ([2], [1])
    assert checkpoint.load(tmp_path / "alone" / "rank-0-alone", 1)["w"].tolist() == [0, 0]


def spoil_a_shard_and_tear_a_copy(rank, url):
    state, written = sharded(0, "fsdp"), threading.Event()
    weight = state["model"][0].weight
    with Checkpointer(url, keep=1) as saver, torch.no_grad():
        for step in (1, 2, 3):
            saver.save(step, state)
            weight.to_local()[0] = math.nan if rank else 0
        saver.wait()
        copy = staging._copy
        staging._copy = lambda pairs: (not pairs or written.wait(60), copy(pairs))
        saved = saver.save(4, state, overlap=True)
        weight.mul_(2)
        written.set()
        assert "model/0.weight changed outside" in str(saved.exception())


def test_sharded_weights_are_watched_on_every_rank(tmp_path):
    on_ranks(2, spoil_a_shard_and_tear_a_copy, tmp_path)
    assert steps_in(tmp_path) == [1, 3]


def fail_together(rank):
    def fail(kind):
        if kind:
            raise kind("the cause")

    for kinds, expected in [
        ((None, StorageError), StorageError),
        ((DamagedError, StorageError), StorageError),
        ((StorageError, CheckpointError), CheckpointError),
        ((MemoryError, None), (MemoryError, CheckpointError)[rank]),
    ]:
        with pytest.raises(expected, match="the cause") as raised:
            ReplicaRanks(rank, 2).together(partial(fail, kinds[rank]))
        assert raised.type is expected


def test_all_ranks_agree_on_whether_a_failure_is_worth_waiting_for():
    on_ranks(2, fail_together)


def save_boxes(storage, whole, boxes):
    """Save each box of `whole` as a rank would, and give the manifest."""
    info = TensorInfo("w", "int32", tuple(whole.shape))
    branch = Branch("run", catalog.latest_serial(storage, []) + 1, None, 0)

    def save(rank):
        part = whole[boxes[rank]]
        shard = Shard(info, tuple(span.start for span in boxes[rank]), tuple(part.shape))
        request = Save(branch, 1, {}, StateLayout({"w": {"tensor": "w"}}, [shard]))
        saver = Saver(storage, WriterSettings(rank, len(boxes), True, Retention(1)), lambda: None)
        saver.save(request, part.numpy().copy().reshape(-1).view("u1"))
        saver.close()

    with ThreadPoolExecutor(len(boxes)) as ranks:
        list(ranks.map(save, range(len(boxes))))
    return catalog.read_manifest(storage, catalog.find(storage))


def test_a_rank_waits_for_as_long_as_another_keeps_storing_its_share(disk, monkeypatch):
    """By a clock that each poll moves on by a second."""
    clock = [0]

    def sleep(_):
        clock[0] += 1
        if clock[0] < 50:
            storage.write(f"data/{name}/{clock[0]}", [])

    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=sleep))
    monkeypatch.setattr(timing, "PEER_PATIENCE", 5)
    storage, name, progress = Storage(disk.url), Name(1, "run", 1), []
    peers = exchange.Exchange(storage, name, 0, 2, True, lambda: progress.append(1), lambda: None)
    with pytest.raises(CheckpointError, match="waited 6 s for rank 1"):
        peers.share([])
    assert len(progress) == 49


def read_box(storage, manifest, box):
    out = torch.zeros([span.stop - span.start for span in box], dtype=torch.int32)
    plan = reader._Plan()
    plan.add(manifest.tensors[0], Target(out, tuple(span.start for span in box), live=False))
    chunks.read(storage, manifest, plan.wanted)
    for destination, source in plan.copies:
        destination.copy_(source)
    return out


@st.composite
def shardings(draw):
    shape = draw(st.lists(st.integers(1, 7), min_size=1, max_size=3))

    def grid(most):
        cuts = [[0, size] for size in shape]
        for dim in draw(st.lists(st.integers(0, len(shape) - 1), max_size=most)):
            cuts[dim].append(draw(st.integers(0, shape[dim])))
        spans = [itertools.starmap(slice, itertools.pairwise(sorted(at))) for at in cuts]
        return list(itertools.product(*spans))

    return shape, grid(2) * draw(st.integers(1, 2)), grid(3)


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
@given(shardings())
def test_any_sharding_restores_onto_any_other(tmp_path_factory, sharding):
    shape, saved, wanted = sharding
    whole = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    storage = Storage(tmp_path_factory.mktemp("boxes"))
    manifest = save_boxes(storage, whole, saved)
    assert catalog.summarize(manifest).stored_bytes <= whole.nbytes
    for box in wanted:
        assert torch.equal(read_box(storage, manifest, box), whole[box])


def test_a_rank_reads_only_the_chunks_that_it_needs(disk):
    whole = torch.randint(-(2**31), 2**31, (16, CHUNK_BYTES // 8), dtype=torch.int32)
    storage, columns = Storage(disk.url), slice(0, whole.shape[1])
    manifest = save_boxes(storage, whole, [(slice(0, 16), columns)])
    for rows, needed in ((slice(4, 6), 1), (slice(5, 7), 2)):
        disk.bytes_read = 0
        assert torch.equal(read_box(storage, manifest, (rows, columns)), whole[rows])
        assert disk.bytes_read == needed * CHUNK_BYTES
