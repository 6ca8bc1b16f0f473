"""Agreement between ranks, as real processes."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from paft import checkpoint
from paft.checkpoint import Checkpointer, CheckpointError, timing
from paft.checkpoint.errors import DamagedError, StorageError
from paft.checkpoint.group import ReplicaRanks
from tests.checkpoint.disks import steps_in
from tests.checkpoint.ranks import on_ranks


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
