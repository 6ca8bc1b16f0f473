"""A run is one run to its script, its trackers and its alerts, through any fault."""

import json
import shlex
import subprocess
from types import SimpleNamespace

import msgspec
import pytest

from paft import events
from paft.fleet.worker import SPEC_VARIABLE, RunNames, WorkerSpec
from paft.launch import run_names
from paft.system import leadership
from paft.training.features import trackers
from tests.launch.launches import until

HYDRA = """
    import os, hydra, paft, torch
    from hydra.core.hydra_config import HydraConfig
    from torch.utils.tensorboard import SummaryWriter

    @hydra.main(version_base=None, config_path=".", config_name="config")
    def main(config):
        names = [os.environ[n] for n in ("PAFT_RUN_ID", "TORCHELASTIC_RUN_ID", "WANDB_RUN_ID")]
        with open("seen", "a") as seen:
            print(*names, os.environ["PAFT_RUN_DIR"], file=seen)
        model = torch.nn.Linear(2, 1)
        optimizer, writer = torch.optim.SGD(model.parameters(), config.rate), SummaryWriter()
        folder = HydraConfig.get().runtime.output_dir + "/checkpoints"
        options = dict(checkpoint_dir=folder, checkpoint_every=4, snapshot_every=0)
        with paft.Job(model, optimizer, 2, **options) as job:
            for step in job.steps(14):
                for _ in step:
                    model(torch.ones(2)).sum().backward()
                optimizer.step()
                job.once(lambda: writer.add_scalar("loss", step.number, step.number))
                if step.number % 2 == 0:
                    job.once(lambda: writer.add_scalar("by epoch", 0, step.number // 2))

    main()
"""


@pytest.mark.slow
def test_a_hydra_package_has_one_folder_one_curve_and_alerts(folder):
    pytest.importorskip("hydra")
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (folder.path / "package").mkdir()
    folder.write("package/__init__.py", "")
    folder.write("package/train.py", HYDRA)
    folder.write("package/config.yaml", "rate: 1.0")
    faults = "--inject=kill:replica=leader,step=3", "--inject=kill:replica=all,step=12"
    flags = "--replicas=2", "--grace=1m", "--on-event=cat >> alerts; exit 3", *faults
    code, _, err = folder.result(folder.run(*flags, "-m", "package.train", "rate=0.1"))
    assert code == 0, err
    assert folder.logged(events.Began, rollback=True)[0].lost_steps >= 3

    lives = (folder.path / "seen").read_text().splitlines()
    (curves,), name = (folder.path / "runs").iterdir(), lives[0].split()[0]
    assert len(lives) > 2 and set(lives) == {f"{name} {name} {name} {folder.run_dir}"}
    assert curves.name == name and len(list(folder.path.glob("outputs/*/*"))) == 1
    board = reading.EventAccumulator(str(curves)).Reload()
    assert [each.step for each in board.Scalars("loss")] == list(range(1, 15))
    assert [each.step for each in board.Scalars("by epoch")] == list(range(1, 8))

    alerts = list(map(json.loads, (folder.path / "alerts").read_text().splitlines()))
    losses = [each for each in alerts if each["event"] == "replica_lost"]
    assert len(losses) == len(folder.logged(events.ReplicaLost)) and losses[0]["message"] in err
    assert (alerts[-1]["event"], alerts[-1]["exit_code"]) == ("run_ended", 0)
    assert err.count("--on-event failed (exit code 3)") == 1


def test_the_id_stays_with_the_directory_and_the_experiment_with_an_unfinished_command(tmp_path):
    first = run_names.propose(tmp_path, ("a.py",))
    run_names.keep(tmp_path, first, ("a.py",), finished=False)
    edited = run_names.propose(tmp_path, ("a.py", "--lr=1"))
    for finished in False, True:
        run_names.keep(tmp_path, edited, ("a.py", "--lr=1"), finished=finished)
        assert run_names.propose(tmp_path, ("a.py",)) == first
    run_names.keep(tmp_path, first, ("a.py",), finished=True)
    again = run_names.propose(tmp_path, ("a.py",))
    assert first.id == edited.id == again.id
    assert len({first.experiment, edited.experiment, again.experiment}) == 3


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        ("lr=1 +steps=2", "+steps=2 lr=1", True),
        ("--lr 1 --steps 2", "--lr 2 --steps 1", False),
        ("lr=1 ++lr=2", "++lr=2 lr=1", False),
    ],
)
def test_overrides_in_another_order_are_the_same_command(tmp_path, before, after, is_same):
    before, after = (("a.py", *words.split()) for words in (before, after))
    first = run_names.propose(tmp_path, before)
    run_names.keep(tmp_path, first, before, finished=False)
    assert (run_names.propose(tmp_path, after) == first) == is_same


@pytest.mark.slow
def test_a_preempted_hydra_job_resumes_as_its_last_message_says(folder):
    pytest.importorskip("hydra")
    folder.write("train.py", HYDRA)
    folder.write("config.yaml", "rate: 1.0")
    code, _, err = folder.result(folder.start("run", "--inject=preempt:step=5", "train.py"))
    assert code == 143, err
    flags = shlex.split(err.splitlines()[-1].partition(", add ")[2])
    code, _, err = folder.result(folder.start("run", *flags, "train.py"))
    assert code == 0 and "resumed at step" in err, err


def test_wandb_gets_each_row_once_until_a_rollback_is_asked_for(tmp_path, monkeypatch):
    rows, names = [], RunNames("id", "name")
    spec = WorkerSpec(1, 0, 0, 1, True, "", "", "", run=names)
    monkeypatch.setenv(SPEC_VARIABLE, msgspec.json.encode(spec).decode())
    kind = type("Run", (), {"id": "name", "log": lambda _, data: rows.extend(data.items())})
    trackers.patch_wandb(SimpleNamespace(Run=kind))

    def life(*logs, leads=True, rollbacks=()):
        monkeypatch.setattr(leadership, "leads", leads)
        feature = trackers.Trackers(SimpleNamespace(spec=spec, job=0, run_dir=tmp_path))
        plan = SimpleNamespace(state=SimpleNamespace(rollbacks=rollbacks))
        for key, step in logs:
            feature.before_step(SimpleNamespace(number=step, plan=plan))
            kind().log({key: step})
        feature.close()

    life(("loss", 1), ("loss", 2))
    life(("loss", 3), leads=False)
    life(("loss", 1), ("loss", 2), ("score", 2), ("loss", 3))
    life(("loss", 2), rollbacks=["asked"])
    assert rows == [("loss", 1), ("loss", 2), ("score", 2), ("loss", 3), ("loss", 2)]


DEBUGGED = """
    import os, paft, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with paft.Job(model, optimizer, 2) as job:
        for step in job.steps(4):
            for _ in step:
                model(torch.ones(2)).sum().backward()
            optimizer.step()
            if step.number in (1, 3):
                breakpoint()
"""


@pytest.mark.slow
def test_whoever_leads_gets_the_debugger_and_the_others_pass_it(folder):
    folder.write("train.py", DEBUGGED)
    flags = "--run-dir=run", "--debug", "--replicas=2", "--inject=kill:replica=0,step=2"
    launcher = folder.start("run", *flags, "train.py", stdin=subprocess.PIPE)
    with launcher.stdin:
        for prompts in 1, 3:
            until(lambda: (folder.path / "0.out").read_text().count("(Pdb)") == prompts)  # noqa: B023
            launcher.stdin.write(b"p 'on replica ' + os.environ['PAFT_REPLICA']\ncontinue\n")
            launcher.stdin.flush()
    code, out, err = folder.result(launcher)
    assert (code, out.count("on replica 0"), out.count("on replica 1")) == (0, 1, 1), err
    assert len(folder.logged(events.ReplicaLost)) == 1


@pytest.mark.slow
def test_quitting_the_debugger_ends_the_job(folder):
    folder.write("train.py", DEBUGGED)
    launcher = folder.start("run", "--debug", "--replicas=2", "train.py", stdin=subprocess.PIPE)
    with launcher.stdin:
        launcher.stdin.write(b"quit\ny\n")
    code, _, err = folder.result(launcher)
    assert (code, err.splitlines()[-1]) == (130, "paft: the debugger has quit")
