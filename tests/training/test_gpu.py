"""Jobs on one GPU, which several replicas share over gloo."""

import pytest
import torch

from paft import checkpoint, events
from tests import jobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_a_heal_and_a_rollback_on_a_gpu_change_no_bit(tmp_path):
    options = {"device": "cuda", "checkpoints": True, "job": {"exact": True, "snapshot_every": 1}}
    calm = jobs.run(tmp_path / "calm", replicas=1, **options)
    kills = ["kill:replica=1,step=3,phase=backward", "kill:replica=all,step=8"]
    flags = ["--min-replicas", "3"]
    run = jobs.run(tmp_path / "faulty", replicas=3, inject=kills, flags=flags, **options)
    assert run.hash == calm.hash
    assert run.events(events.Healed)[0].step == 2
    assert [began.source for began in run.rollbacks] == ["memory"]
    stored = checkpoint.load(tmp_path / "faulty" / "checkpoints")["model"]
    torch.testing.assert_close(stored, dict(run.weights), rtol=0, atol=0, check_device=False)


def test_a_flipped_bit_on_a_gpu_is_undone(tmp_path, monkeypatch):
    monkeypatch.setenv("PAFT_BACKEND", "gloo")
    job, flags = {"verify_every": 1}, ["--min-replicas", "3"]
    run = jobs.run(
        tmp_path, replicas=3, inject=["flip:replica=2,step=4"], flags=flags, device="cuda", job=job
    )
    assert [loss.cause.kind for loss in run.losses] == ["corrupt"]
    assert len({record["hash"] for record in run.records("end")}) == 1
