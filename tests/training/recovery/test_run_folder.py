"""What a job leaves in its run directory, and in shared memory."""

import re
import signal

import pytest

from paft import events
from tests import jobs
from tests.training.recovery.runs import same, stored, train

FAILS = "if step.number == 8 and (folder / 'bug').exists(): raise ValueError('a bug')"


@pytest.mark.slow
def test_a_job_with_no_checkpoint_dir_goes_on_after_a_preemption_and_a_failure(
    tmp_path, undisturbed
):
    def advised(run):
        (last,) = run.events(events.RunEnded)[-1:]
        assert f"the same command with --run-dir {tmp_path / 'run'}" in last.text
        return stored(re.search("checkpoint_dir='(.*)'", last.text)[1])[-1]

    (tmp_path / "bug").touch()
    launch = {"replicas": 2, "hooks": {"batch": FAILS}, "pause": 0.01}
    first = advised(jobs.run(tmp_path, inject=["preempt:step=2"], code=143, **launch))
    second = advised(jobs.run(tmp_path, code=1, **launch))
    (tmp_path / "bug").unlink()
    run = jobs.run(tmp_path, **launch)
    assert 0 < first <= second < 8
    assert [b.step for b in run.events(events.Began) if not b.rollback] == [0, first, second]
    assert run.hash == undisturbed().hash


@pytest.mark.slow
def test_so_it_is_stored_when_a_rollback_fails_its_check(tmp_path):
    batch = "if (folder / 'died.once').exists(): inputs.mul_(2)"
    body = "if step.number == 4 and once('died'): os.kill(os.getpid(), 9)"
    job = {"exact": True, "snapshot_every": 1}
    run = jobs.run(tmp_path, hooks={"batch": batch, "body": body}, job=job, code=1)
    assert stored(re.search("after the rollback.*checkpoint_dir='(.*)'", run.output)[1]) == [3]


@pytest.mark.slow
def test_and_when_its_update_differs_it_is_stored_without_that_update(tmp_path, undisturbed):
    hooks = {
        "batch": "if step.number == 5 and once('bug'): os.kill(os.getpid(), 9)",
        "body": "if (folder / 'bug.once').exists() and once('odd'): model.head.bias.data += 1",
    }
    launch = {"job": {"exact": True, "snapshot_every": 1}, "hooks": hooks}
    run = jobs.run(tmp_path, code=1, **launch)
    folder = re.search("step 4 does not end as it did.*checkpoint_dir='(.*)'", run.output)[1]
    assert stored(folder) == [3]
    run = jobs.run(tmp_path, **launch)
    assert run.events(events.Began)[-1].step == 3
    assert run.hash == undisturbed().hash


@pytest.mark.slow
def test_ctrl_c_under_the_launcher_stores_the_step_and_a_second_one_stops_at_once(tmp_path):
    press = "os.kill(__import__('psutil').Process().parent().ppid(), 2)"
    hooks = {
        "body": f"if step.number == 3 and once('pressed'): {press}",
        "batch": f"while (folder / 'impatient').exists(): {press}; time.sleep(0.05)",
    }
    launch = {"replicas": 2, "steps": 10**6, "samples": 1000, "hooks": hooks, "code": 130}
    run = jobs.run(tmp_path, **launch)
    last = max(record["step"] for record in run.records("step"))
    assert stored(re.search("checkpoint_dir='(.*)'", run.output)[1]) == [last]
    (tmp_path / "impatient").touch()
    run = jobs.run(tmp_path, **launch)
    assert run.events(events.Began)[-1].step == last
    assert run.events(events.RunEnded)[-1].exit_code == 130


def test_ctrl_c_in_a_bare_script_stores_a_whole_step(tmp_path, monkeypatch, caplog):
    def press(job, step, model):
        if step == 2:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.chdir(tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.raises(KeyboardInterrupt):
        train(None, 10**9, body=press)
    folder = re.search("checkpoint_dir='(.*)'", caplog.text)[1]
    steps = stored(folder)[-1] + 2
    assert same(train(folder, steps)[0], train(None, steps)[0])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


SWEEP = """
import json, os, sys, torch, paft
from pathlib import Path

memory = Path(json.loads(os.environ["PAFT_WORKER_SPEC"])["memory_dir"])
for number, folder in enumerate(["a", None, "c"]):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with paft.Job(model, optimizer, 1, checkpoint_dir=folder, snapshot_every=1) as job:
        for step in job.steps(4):
            for _ in step:
                model(torch.ones(2)).sum().backward()
            optimizer.step()
            if number == 2 and not Path("died").exists():
                Path("died").touch()
                os.kill(os.getpid(), 9)
print("buffers", [len(list(memory.glob(f"{job}rank-*/?"))) for job in ("", "job-1/")])
"""


@pytest.mark.slow
def test_finished_jobs_free_their_snapshots_and_an_emptied_folder_is_refused(tmp_path):
    (script := tmp_path / "sweep.py").write_text(SWEEP)
    assert "buffers [0, 1]" in jobs.run(tmp_path, script=script).output
    (tmp_path / "a").rename(tmp_path / "unmounted")
    assert "stored step 4 there" in jobs.run(tmp_path, script=script, code=1).output


@pytest.mark.slow
def test_ranks_that_name_different_folders_are_refused(tmp_path):
    start = "import torch.distributed as d; d.init_process_group('gloo')"
    text = SWEEP.replace('["a", None, "c"]', '[os.environ["RANK"]]').replace(
        "model = torch.nn.Linear(2, 2)",
        f"{start}; model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))",
    )
    (script := tmp_path / "sweep.py").write_text(text)
    run = jobs.run(tmp_path, script=script, flags=["--replica-size=2"], code=1)
    assert "on another rank" in run.output
