"""Two replicas of two ranks under Lightning: like four processes of its own, whatever fails."""

import sys

import pytest
import torch

from paft import events
from tests import jobs
from tests.integrations import lit_ranks

pytestmark = pytest.mark.slow
LAYOUTS = {"fsdp": {}, "ddp": {"kind": "ddp"}, "tp": {"kind": "tp"}}
NOISY = {"noisy": True}


def launch(folder, fits, **arguments):
    flags = ["--replica-size", "2", "--min-replicas", "2", "--preload", lit_ranks.__name__]
    given = {"script": lit_ranks.__file__, "job": {"exact": True}, "fits": fits}
    return jobs.run(folder, replicas=2, flags=flags, **given, **arguments)


def saved(folder, epoch):
    return folder / "lightning_logs" / "version_0" / "checkpoints" / f"epoch={epoch}.ckpt"


def end(folder):
    return torch.load(folder / "end.pt")


def same(got, expected, atol=0.0):
    torch.testing.assert_close(got, expected, rtol=0, atol=atol)


def test_they_train_log_and_resume_as_four_processes_do_and_faults_change_nothing(tmp_path):
    stock, calm, faults = (tmp_path / name for name in ("stock", "calm", "faults"))
    words = jobs.script_words(stock, lit_ranks.__file__, fits=LAYOUTS)
    jobs.finish(jobs.start([sys.executable, *words], stock), stock)
    resumed = {
        "from a folder": {"resume": str(saved(stock / "fsdp", 0))},
        "from a file": NOISY | {"resume": str(saved(calm / "noisy", 0))},
    }
    normed = {"normed": {"kind": "ddp", "sync_batchnorm": True}}
    run = launch(calm, LAYOUTS | {"noisy": NOISY} | resumed | normed)
    refused = [(each["name"], each["text"].partition(":")[0]) for each in run.records("refused")]
    assert refused == [("normed", "paft cannot honour sync_batchnorm on CPUs")] * 4
    assert not run.losses and not run.events(events.Note)
    assert len(jobs.Run(calm / "fsdp", 0, "").records("prepared")) == 1
    for name in LAYOUTS:
        ours, theirs = end(calm / name), end(stock / name)
        same(ours["weights"], theirs["weights"], 1e-5)
        same(torch.load(saved(calm / name, 1))["state_dict"], ours["weights"])
        assert ours["best"] == theirs["best"]
        assert len(ours["rows"]) == len(theirs["rows"]) > 10
        for row, expected in zip(ours["rows"], theirs["rows"], strict=True):
            whole = {key: value for key, value in expected.items() if not key.endswith("_step")}
            assert {key: row[key] for key in whole} == pytest.approx(whole, rel=1e-4)
    rows = end(calm / "fsdp")["rows"]
    assert [row["samples_step"] for row in rows if "samples_step" in row] == [32, 32, 12] * 2
    same(end(calm / "from a folder")["weights"], end(stock / "fsdp")["weights"], 1e-5)
    same(end(calm / "from a file")["weights"], end(calm / "noisy")["weights"])

    inject = ["kill:replica=leader,rank=1,step=2,phase=backward", "kill:replica=all,step=6"]
    run = launch(faults, {"noisy": NOISY | {"deaths": [("validated", 0)]}}, inject=inject)
    assert len(run.losses) == 4 and len(run.rollbacks) == 1 and not run.events(events.Note)
    ours, expected = end(faults / "noisy"), end(calm / "noisy")
    same(ours["weights"], expected["weights"])
    assert (ours["rows"], ours["best"]) == (expected["rows"], expected["best"])
    files = (torch.load(saved(each / "noisy", 1)) for each in (faults, calm))
    same(*(each["optimizer_states"][0]["state"] for each in files))
