"""Where buckets stand between a replica's own collectives. gloo stands in for NCCL."""

import os
from graphlib import CycleError
from itertools import count

import pytest
import torch
import torch.distributed as dist

from paft.collectives.reduce import buckets
from paft.collectives.reduce.reduction import Reducer
from paft.collectives.transport import cuda
from paft.collectives.transport.group import GroupError
from tests.collectives.members import run
from tests.collectives.orders import one_order
from tests.collectives.steps import assert_gradients, expected, inputs, mlp, share_out, step

IDLE_STEP, CRAMPED_STEP = 2, 12


def steps(member, *, in_order):
    """Two replicas of two ranks. Each of four layers is a bucket, and a collective follows it."""
    replica, rank = divmod(member.index, 2)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{member.folder}/r{replica}", world_size=2, rank=rank)
    group, model, launches, told = member.group(rank, [rank, rank + 2]), mlp(), [], []
    group.in_order, submit, numbers = in_order, group.submit, {"c": count(), "B": count()}

    def note(kind, where):
        launches.append((kind, where, next(numbers[kind])))
        told[-1] += kind

    def noting(job, *streams):
        def launch(transport):
            note("B", rank)
            return job(transport)

        if streams and not in_order:  # as if its thread were always quick
            note("B", rank)
        return submit(launch if streams and in_order else job, *streams)

    def collective(_):
        dist.all_reduce(torch.ones(1))
        note("c", replica)

    def work(model, position, talks=True):
        hidden = inputs(position).requires_grad_()
        for at, layer in enumerate(model):
            # As an expert that gets no token: on rank 0 of one replica, and rank 1 of the other.
            idle = len(told) - 1 == IDLE_STEP and at == 2 and position // 2 == rank
            hidden = hidden.clone()
            hidden.register_hook(collective if talks else lambda _: None)
            hidden = hidden if idle else layer(hidden)
        hidden.square().sum().backward()

    group.submit, buckets.KEPT_ON = noting, ()
    reducer = Reducer(list(model.parameters()), exact=True, sharded=False)
    for number in range(CRAMPED_STEP + 3):
        cramped = number == CRAMPED_STEP and member.index == 0
        cuda.room_below_peak = lambda _, cramped=cramped: 0 if cramped else None
        told.append("")
        step(reducer, group, model, share_out(4, 2), work)
        assert_gradients(model, expected(mlp(), 4, lambda *batch: work(*batch, talks=False)))
    return launches, [each.removeprefix("cccc") for each in told]


def test_buckets_keep_their_places_when_one_is_not_ready_on_some_ranks():
    launches, told = zip(*run(4, lambda member: steps(member, in_order=True)), strict=True)
    one_order(launches)
    after, among = "ccccBBBB", "BcBcBcBc"
    idle = [after, among, among + "B", "BccBcBcB", *[among] * 8]
    # A bucket that had to leave before it was ready is summed again, and then has no fixed place.
    assert told[0] == told[2] == [*idle, among + "BBBB", after, among]
    assert told[1] == told[3] == [*idle, among, among, among]


def test_buckets_that_leave_when_they_are_ready_could_deadlock():
    launches, _ = zip(*run(4, lambda member: steps(member, in_order=False)), strict=True)
    with pytest.raises(CycleError):
        one_order(launches)


def test_an_error_as_a_bucket_leaves_ends_the_group_and_not_the_backward_pass():
    def body(member):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group, model, ended = member.group(), mlp(), []
        group.in_order, reducer = True, Reducer(list(model.parameters()), exact=True, sharded=False)

        def work(model, position):
            hidden = inputs(position).requires_grad_()
            hidden.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
            model(hidden).sum().backward()
            ended.append(position)

        step(reducer, group, model, share_out(2, 2), work)
        member.barrier("first step")
        group.submit = lambda *_: 1 / 0
        with pytest.raises(GroupError):
            step(reducer, group, model, share_out(2, 2), work)
        return len(ended)

    assert run(2, body) == [2, 2]
