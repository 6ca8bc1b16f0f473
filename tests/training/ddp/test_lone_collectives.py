"""One replica, which takes itself for one of two."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import paft
from paft.training.connection.environment import Environment
from tests import jobs
from tests.checkpoint.ranks import on_ranks

SCRIPT = """
import torch, torch.distributed as dist, paft
dist.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
with paft.Job(model, torch.optim.SGD(model.parameters()), 2) as job:
    for step in job.steps(3):
        for _ in step:
            keys = model(torch.ones(2))
            dist.all_gather([torch.empty(2)], keys.detach())
            keys.sum().backward()
"""


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def nothing(*_):
    pass


def train(model=None, *, loss=nothing, batch=nothing, after=nothing, mapped=None, replicas=2):
    def connect(environment):
        environment.replicas = 1
        try:
            return real(environment)
        finally:
            environment.replicas = replicas

    model, real = model or network(), Environment.connect
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with mock.patch.object(Environment, "connect", connect), paft.Job(model, optimizer, 2) as job:
        dist.broadcast_object_list(["a name"])
        for step in job.steps(2):
            for _ in step:
                loss(outputs := model(torch.randn(3, 4)))
                outputs.square().mean().backward()
                batch(model)
            optimizer.step()
            after(model)
            if mapped:
                job.map(mapped, [0])
        dist.all_reduce(torch.ones(1))


def gather(outputs):
    dist.all_gather([torch.empty_like(outputs)], outputs.detach())


def summed(outputs):
    return functional.all_reduce(outputs.detach() * 2, "sum", dist.group.WORLD) + 1


def refused(name="[a-z_]+"):
    return pytest.raises(paft.JobError, match=f"collective {name} in .*test_lone_collectives.py")


def _refused():
    for loss in (
        gather,
        torch.no_grad()(gather),
        differentiable.all_gather,
        differentiable.all_reduce,
        summed,
        torch.compile(summed, backend="aot_eager", fullgraph=True),
        lambda outputs: dist.all_reduce(torch.tensor(len(outputs)), group=dist.new_group([0])),
    ):
        with refused():
            train(loss=loss)
    with refused("allreduce"):
        train(after=lambda _: dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX))
    with refused("broadcast"):
        train(after=lambda _: dist.broadcast_object_list([True]))
    inside = network()
    inside[0].register_forward_hook(lambda _, __, outputs: gather(outputs))
    with refused("allgather"):
        train(DistributedDataParallel(inside))
    with pytest.raises(paft.JobError, match="SyncBatchNorm model/1 spans only this process"):
        train(nn.SyncBatchNorm.convert_sync_batchnorm(network()))


def by_hand(model):
    gradients = [parameter.grad for parameter in model.parameters()]
    for tensor in *gradients, torch.cat([gradient.flatten() for gradient in gradients]):
        dist.all_reduce(tensor)


def evaluate(model):
    gather(model.eval()(torch.ones(2, 4)))
    model.train()


def _allowed():
    train(loss=gather, replicas=1)
    train(batch=by_hand, after=by_hand)
    train(loss=lambda _: dist.barrier(), after=evaluate)
    train(DistributedDataParallel(network(), find_unused_parameters=True))
    train(nn.SyncBatchNorm.convert_sync_batchnorm(network()).eval())
    mesh = init_device_mesh("cpu", (1,))
    train(fully_shard(network(), mesh=mesh), after=lambda model: model[0].weight.full_tensor())
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    train(parallelize_module(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), mesh, plan))


def _alone(_):
    _refused()
    _allowed()


def test_the_scripts_own_collectives_are_refused_and_no_others():
    on_ranks(1, _alone)


def count(_):
    dist.all_reduce(torch.tensor(12))


def of_shards(model):
    squares = sum(p.grad.to_local().square().sum() for p in model.parameters())
    for tensor in squares, squares.isfinite().int():
        dist.all_reduce(tensor)


def _together(_):
    def replicated():
        return DistributedDataParallel(network())

    def sharded():
        return fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))

    def gather_both(outputs):
        differentiable.all_gather(outputs)

    for make in replicated, sharded:
        train(make(), loss=gather_both, batch=count, after=torch.no_grad()(count), mapped=count)
    train(sharded(), after=of_shards)
    train(replicated(), after=count, replicas=1)
    for make, after in [
        (replicated, lambda _: dist.all_reduce(torch.tensor(0.5))),
        (replicated, count),
        (sharded, count),
    ]:
        with refused("allreduce"):
            train(make(), after=after)


def test_ranks_may_share_a_microbatch_but_not_add_up_their_replicas_batches():
    on_ranks(2, _together)


def _accelerated(_):
    from accelerate import Accelerator

    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    accelerator = Accelerator(cpu=True)
    train(loss=accelerator.gather_for_metrics, after=lambda _: accelerator.wait_for_everyone())
    with refused():
        train(loss=accelerator.gather)


def test_accelerate_gathers_for_the_script():
    pytest.importorskip("accelerate")
    on_ranks(1, _accelerated)


@pytest.mark.slow
def test_replicas_of_one_rank_end_with_the_line_that_gathers(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    output = jobs.run(tmp_path, script=script, replicas=2, code=1).output
    assert f"the collective allgather in {script}, line 9, spans only this process" in output
