"""The script, its modules and its configuration are edited under a running job."""

import shutil

import psutil
import pytest

from paft import events
from tests.launch.launches import TRAINING, until

SCRIPT = TRAINING.replace(
    "optimizer.step()",
    """optimizer.step()
            if pathlib.Path("late").exists():
                import late
                print(os.environ["PAFT_REPLICA"], os.getpid(), early.TEXT, late.TEXT, file=seen)""",
).replace(
    "    model =", "    import early\n    seen = open('seen', 'a', buffering=1)\n    model =", 1
)


def write(folder, text):
    (folder.path / "code").mkdir(exist_ok=True)
    folder.write("code/train.py", SCRIPT)
    for name in "early", "late":
        folder.write(f"code/{name}.py", f"TEXT = {text!r}")


def seen(folder):
    return {tuple(line.split()) for line in (folder.path / "seen").read_text().split("\n")[:-1]}


@pytest.mark.slow
def test_hosts_run_one_text_until_all_are_launched_anew(folder):
    write(folder, "first")
    flags = "--hosts", "2", "--address", folder.address()
    first, second = (folder.run(*flags, "--host", host, "code/train.py") for host in "01")
    folder.await_commit(replicas=2)

    # A new fork server needs neither the files nor the run directory.
    shutil.rmtree(folder.path / "code")
    shutil.rmtree(folder.run_dir)
    (folder.path / "late").touch()
    until(lambda: len(seen(folder)) == 2)
    (server,) = psutil.Process(second.pid).children()
    server.kill()
    until(lambda: len(seen(folder)) == 3)

    write(folder, "other")
    second.kill()
    code, _, err = folder.result(folder.run(*flags, "--host", "1", "code/train.py"))
    assert (code, "this host's text of early.py differs" in err) == (2, True), err
    folder.await_commit(replicas=1)
    assert {line[2:] for line in seen(folder)} == {("first", "first")}

    first.kill()
    first.wait()
    folder.write("code/train.py", SCRIPT.replace("lr=0.01", "lr=0.02"))
    again = [folder.run(*flags, "--host", host, "code/train.py") for host in "01"]
    until(lambda: sum(line[2:] == ("other", "other") for line in seen(folder)) == 2)
    folder.stop()
    assert [folder.result(launcher)[0] for launcher in again] == [0, 0]
    assert len(folder.logged(events.RunStarted)) == 2


CONFIGURED = """
    import json, os, pathlib, hydra, paft, torch

    @hydra.main(version_base=None, config_path="conf", config_name="main")
    def main(config):
        late = json.loads(pathlib.Path(config.schedule).read_text())
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with paft.Job(model, optimizer, 2, exact=True, snapshot_every=0) as job:
            for step in job.steps(8):
                for _ in step:
                    model(torch.ones(2)).square().sum().backward()
                norm = config.clip.norm * (late if step.number > 6 else 1)
                torch.nn.utils.clip_grad_norm_(model.parameters(), norm)
                optimizer.step()
                if step.number == 2:  # someone prepares the next run
                    os.system("echo 'norm: 0.001' > conf/clip/usual.yaml; echo 9 > late.json")
        print(config.clip.norm, late)

    main()
"""


@pytest.mark.slow
def test_a_restarted_replica_has_the_configuration_that_the_launch_began_with(folder):
    pytest.importorskip("hydra")
    (folder.path / "conf/clip").mkdir(parents=True)
    folder.write("train.py", CONFIGURED)
    folder.write("conf/main.yaml", "defaults: [{clip: usual}, _self_]")
    folder.write("conf/clip/usual.yaml", "norm: 0.1")
    folder.write("late.json", "0.5")
    launcher = folder.run("--inject=kill:replica=0,step=5", "train.py", "+schedule=late.json")
    code, out, err = folder.result(launcher)
    assert (code, out) == (0, "0.1 0.5\n"), err
    logs = "".join(log.read_text() for log in folder.run_dir.glob("workers/replica*.log"))
    assert folder.logged(events.ReplicaLost) and "usual.yaml has changed" in logs


TWO_JOBS = """
    import os, pathlib, paft, torch
    rates = []
    for steps in 2, 5:
        rates.append(float(pathlib.Path("rate.yaml").read_text()))
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), rates[-1])
        with paft.Job(model, optimizer, 2) as job:
            for step in job.steps(steps):
                for _ in step:
                    model(torch.ones(2)).sum().backward()
                optimizer.step()
                os.system(f"echo 0.{steps} > rate.yaml")
    print(*rates)
"""


@pytest.mark.slow
def test_a_second_job_has_the_configuration_that_was_first_read_for_it(folder):
    folder.write("train.py", TWO_JOBS)
    folder.write("rate.yaml", "0.1")
    code, out, err = folder.result(folder.run("--inject=kill:replica=0,step=4", "train.py"))
    assert (code, out) == (0, "0.1 0.2\n"), err
    assert folder.logged(events.ReplicaLost)
