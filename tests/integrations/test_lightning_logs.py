"""TensorBoard's curves and the best checkpoint, through new leaders and launches."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import jobs
from tests.integrations import lit_tutorial

pytestmark = pytest.mark.slow
JOB = {
    "script": lit_tutorial.__file__,
    "replicas": 2,
    "flags": ["--preload", lit_tutorial.__name__],
}
KILLS = ["kill:replica=leader,step=5", "kill:replica=all,step=8"]


def outcome(run):
    logs = EventAccumulator(str(run.folder / "lightning_logs" / "version_0")).Reload()
    curves = [[(each.step, each.value) for each in logs.Scalars(t)] for t in ("hp_metric", "own")]
    return {**run.records("end")[-1], "replica": None, "curves": curves}


def test_faults_change_neither_the_curves_nor_the_best_checkpoint(tmp_path):
    calm = outcome(jobs.run(tmp_path / "calm", **JOB))
    assert (calm["best"], calm["exists"]) == ("epoch=1-step=6.ckpt", True)
    assert list(map(len, calm["curves"])) == [6, 5]

    folder = tmp_path / "relaunched"
    words = jobs.command(folder, inject=[*KILLS, "preempt:step=11"], **JOB)
    jobs.finish(jobs.start(words, folder), folder, 143)
    assert outcome(jobs.run(folder, **JOB)) == calm
    assert outcome(jobs.run(tmp_path / "dated", inject=KILLS, dated=True, **JOB)) == calm
