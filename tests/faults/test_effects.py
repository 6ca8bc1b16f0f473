import inspect
import subprocess
import sys

import pytest
import torch

from paft.faults.effects import LauncherFaults, WorkerFaults
from paft.faults.kinds import KINDS, Failpoint, parse
from paft.fleet.injection import FaultInjector
from tests import jobs


@pytest.mark.parametrize("name", KINDS)
def test_every_kind_has_an_effect_where_its_row_says_and_a_row_in_the_docs(name):
    kind = KINDS[name]
    actor = {"worker": WorkerFaults, "supervisor": FaultInjector}.get(kind.actor, LauncherFaults)
    assert f'"{kind.effect or name}"' in inspect.getsource(actor)
    assert f"\n| `{name}` |" in (jobs.ROOT / "docs/injecting.md").read_text()


def test_a_flip_changes_one_weight_and_a_second_flip_undoes_it():
    weight = torch.nn.Parameter(torch.ones(3))
    faults, at = WorkerFaults([weight]), Failpoint(1, "optimizer")
    faults.inject("flip", 0.0, at)
    assert (weight != 1).tolist() == [True, False, False]
    faults.inject("flip", 0.0, at)
    assert weight.tolist() == [1, 1, 1]


def test_a_folder_that_is_away_comes_back_when_the_launcher_ends(tmp_path):
    folder = tmp_path / "checkpoints"
    (folder / "data").mkdir(parents=True)
    faults = LauncherFaults(tmp_path, later=lambda *_: None)
    faults.inject(parse(f"away:dir={folder},for=1h,step=1"), [])
    assert folder.is_file()
    faults.close()
    assert (folder / "data").is_dir()


def test_the_launcher_imports_no_torch():
    code = "import sys, paft.launch.launcher; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
