"""What needs several ranks but no launcher."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import paft
from paft import checkpoint
from paft.training.data.coordinates import Coordinates, of_model
from tests.checkpoint.ranks import on_ranks
from tests.end_to_end.sharded import train
from tests.end_to_end.sharded.references import one_process, one_replica


@pytest.mark.slow
def test_a_checkpoint_resumes_with_another_replica_size_and_layout(tmp_path):
    stored = str(tmp_path / "checkpoints")
    for steps, layout, size in [(3, "fsdp+tp", 4), (6, "fsdp", 3), (9, "ddp", 2), (12, "", 1)]:
        script = {"layout": layout, "steps": steps, "dropout": 0, "checkpoints": stored}
        run = one_replica(tmp_path / str(size), size, **script)
        assert {record["step"] for record in run.records("step")} == {steps - 2, steps - 1, steps}
    torch.testing.assert_close(checkpoint.load(stored)["model"], one_process(12, dropout=0)[0])


def _pipelines(_, folder):
    for layout in ("pp+fsdp", "pp+ddp"):
        script = {"layout": layout, "steps": 2, "find_unused": False}
        train.main(folder=str(folder), checkpoints=str(folder / layout), **script)


@pytest.mark.slow
def test_pipeline_stages_may_be_data_parallel(tmp_path):
    on_ranks(4, _pipelines, tmp_path)
    weights, _ = one_process(2, data_ranks=2, pipeline=True)
    for layout in ("pp+fsdp", "pp+ddp"):
        torch.testing.assert_close(checkpoint.load(tmp_path / layout)["model"], weights)


def _refused(_, folder):
    with pytest.raises(ValueError, match="give it find_unused_parameters=True"):
        train.main(folder=folder, layout="ddp", find_unused=False)
    train.main(folder=folder, layout="ddp", find_unused=False, steps=1, job={"exact": False})
    for layout in ("ddp", "fsdp"):
        with pytest.raises(paft.JobError, match="drop no_sync"):
            train.main(folder=folder, layout=layout, no_sync=True)

    with pytest.raises(paft.JobError, match="drop no_sync"):  # the rest of the model has gradients
        train.main(folder=folder, layout="fsdp", no_sync="partly")

    def weigh_late(step, loss):
        loss.backward()
        step.weight(2)

    def bypass_backward(step, loss):
        step.weight(2)
        (model.weight.grad,) = torch.autograd.grad(loss, model.weight)

    model = nn.Linear(1, 1)
    for batch, remedy in [(weigh_late, "before backward"), (bypass_backward, "such as 1F1B")]:
        job = paft.Job(model, torch.optim.SGD(model.parameters()), 1)
        with pytest.raises(paft.JobError, match=remedy), job:
            for step in job.steps(1):
                for _ in step:
                    batch(step, model(torch.ones(1)).sum())


def test_what_would_give_a_wrong_gradient_is_refused_with_the_remedy(tmp_path):
    on_ranks(3, _refused, str(tmp_path))


def _meshes(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    model = parallelize_module(nn.Linear(2, 2), mesh["tp"], ColwiseParallel())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match=r"pass it mesh=mesh\['dp'\]"):
        paft.Job(model, optimizer, paft.Batches(range(4), batch_size=2, microbatch_size=1))
    first = paft.Batches(range(4), batch_size=2, microbatch_size=1, mesh=DeviceMesh("cpu", [0]))
    if rank:
        with pytest.raises(ValueError, match="rank 1 is not in the mesh"):
            paft.Job(model, optimizer, first)
    context = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "cp"))
    shards = fully_shard(nn.Linear(2, 2), mesh=context["dp", "cp"]._flatten()).parameters()
    assert of_model(shards, rank, 2) == Coordinates(0, 1)
    return of_model(model.parameters(), rank, 2)


def test_the_models_mesh_places_the_ranks_and_exposes_a_missing_data_mesh():
    assert on_ranks(2, _meshes) == [Coordinates(0, 1)] * 2
