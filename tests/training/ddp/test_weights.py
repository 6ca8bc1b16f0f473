"""``step.weight`` in a replica of two ranks, against one process without paft."""

from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import paft
from paft.compat.backward import Scaling
from tests.checkpoint.ranks import on_ranks

ROWS, CPU = torch.linspace(-1, 2, 128).sin().view(8, 4, 4), torch.device("cpu")


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))


def expected():
    model = network()
    (sum((at + 1) * model(rows).square().mean() for at, rows in enumerate(ROWS)) / 36).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def check(model, run, mesh=None):
    data = paft.Batches(range(8), batch_size=8, microbatch_size=1, mesh=mesh)
    with paft.Job(model, torch.optim.SGD(model.parameters()), data) as job:
        for step in job.steps(1):
            for (at,) in step:
                run(ROWS[at], lambda at=at, step=step: step.weight(at + 1))
            found = {name: parameter.grad for name, parameter in model.named_parameters()}
    for name, grad in found.items():
        whole = grad.full_tensor() if hasattr(grad, "full_tensor") else grad
        torch.testing.assert_close(whole, expected()[name])


def _data_parallel():
    def run(rows, weigh):
        weigh()
        outputs = model(rows)
        outputs.backward(outputs.detach() * 2 / outputs.numel())

    mesh = init_device_mesh("cpu", (2,))
    for model in nn.parallel.DistributedDataParallel(network()), fully_shard(network(), mesh=mesh):
        check(getattr(model, "module", model), run)


def _by_hand(rank, mesh):
    def run(rows, weigh):
        if rank:
            dist.recv(hidden := torch.empty_like(rows), 0)
            weigh()
            part(hidden.requires_grad_()).square().mean().backward()
            dist.send(hidden.grad, 0)
        else:
            dist.send((hidden := part(rows)).detach(), 1)
            dist.recv(gradient := torch.empty_like(rows), 1)
            weigh()
            hidden.backward(gradient)

    check(part := network()[2 * rank :][:2], run, mesh)


def pipeline(kind, own):
    """This rank's stages, and a function that runs a batch."""

    def run(rows):
        schedule.step(*[rows] * (0 in own), target=rows if 3 in own else None)

    whole, example = network(), torch.ones(1, 4, requires_grad=True)
    stages = [pipelining.PipelineStage(whole[at], at, 4, CPU, example, example) for at in own]
    schedule = kind(stages, 4, loss_fn=lambda outputs, _: outputs.square().mean())
    return nn.ModuleDict({str(at): whole[at] for at in own}), run


def _scheduled(rank, mesh, weighs):
    def run(rows, weigh):
        if rank in weighs:
            weigh()
        run_stages(rows)

    model, run_stages = pipeline(pipelining.ScheduleInterleaved1F1B, [rank, rank + 2])
    check(model, run, mesh)


def _weighted(rank):
    _data_parallel()
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "pp"))["dp"]
    _by_hand(rank, mesh)
    for weighs in {1}, {0, 1}:
        _scheduled(rank, mesh, weighs)
    with pytest.raises(paft.JobError, match="stages of a pipeline get different samples"):
        _scheduled(rank, None, {1})


def test_a_weight_counts_once_wherever_the_gradient_comes_from():
    on_ranks(2, _weighted)


def _split(rank, name):
    _, run = pipeline(getattr(pipelining, name), [rank, 3 - rank])
    with closing(Scaling()) as scaling:
        scaling.weigh(2.0)
        run(ROWS[0])
    return scaling.problem


@pytest.mark.parametrize("name", ["ScheduleZBVZeroBubble", "ScheduleDualPipeV"])
def test_a_schedule_that_splits_any_of_the_last_stages_passes_is_refused(name):
    if not hasattr(pipelining, name):
        pytest.skip(f"this torch has no {name}")
    assert "such as 1F1B" in on_ranks(2, _split, name)[0]
