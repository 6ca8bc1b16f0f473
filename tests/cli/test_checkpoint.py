import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from paft import checkpoint
from paft.cli.checkpoint import app

ODD_KEY = "[red]\x1b[2Jkey"


def weights(step):
    return torch.linspace(1, 2, 4096) + step * 1e-6


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A base at step 10, and deltas on it at 20 and 30."""
    folder = tmp_path_factory.mktemp("saved")
    with checkpoint.Checkpointer(folder) as saver:
        for step in (10, 20, 30):
            noise = torch.randn(4096, generator=torch.Generator().manual_seed(0))
            saver.save(step, {"model": {"w": weights(step), ODD_KEY: noise}, "epoch": 1})
    return folder


@pytest.fixture(autouse=True)
def copied(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path / "run")
    monkeypatch.chdir(tmp_path)


def run(line, code=0):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def data(line, code=0):
    return json.loads(run(f"{line} --json", code).stdout)


def flip_a_bit(folder, step):
    path = next(p for p in Path("run", folder).rglob("*") if f"0{step}." in str(p) and p.is_file())
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_ls_lists_steps_with_their_sizes_and_bases():
    rows = data("ls run")
    assert [(row["step"], row["needs"]) for row in rows] == [(10, []), (20, [10]), (30, [10])]
    assert rows[1]["stored_bytes"] < rows[0]["stored_bytes"] < rows[0]["raw_bytes"] == 32_768
    assert "delta on step 10" in run("ls run").stdout


def test_ls_lists_the_others_beside_a_damaged_manifest():
    flip_a_bit("manifests", 20)
    assert [bool(row["damage"]) for row in data("ls run")] == [False, True, False]
    assert "damaged: its manifest" in run("ls run").stdout


def test_show_describes_tensors_and_prints_their_names_as_text():
    shown = data("show run --step 20")
    assert (shown["step"], shown["entries"]) == (20, ["model", "epoch"])
    tensors = {tensor["name"]: tensor for tensor in shown["tensors"]}
    assert tensors["model/w"]["shape"] == [4096]
    assert tensors[f"model/{ODD_KEY}"]["stored_bytes"] == 0
    assert r"model/[red]\x1b[2Jkey" in run("show run").stdout


def test_verify_finds_a_flipped_bit_in_every_checkpoint_that_needs_it():
    assert run("verify run").stdout.count(": ok") == 3
    flip_a_bit("data", 20)
    assert [row["ok"] for row in data("verify run", code=1)] == [True, False, True]
    run("verify run --step 30")
    flip_a_bit("data", 10)
    assert "damaged" in run("verify run --step 30", code=1).stdout


def test_prune_keeps_what_the_kept_checkpoints_need():
    assert data("prune run --keep 1 --dry-run")["steps"] == [10, 20]
    assert len(data("ls run")) == 3
    assert "Removed 1 checkpoint (of step 10)" in run("prune run --keep 1 --keep-every 20").stdout
    assert [(row["step"], row["ok"]) for row in data("verify run")] == [(20, True), (30, True)]


def test_prune_does_not_leave_only_a_damaged_checkpoint():
    flip_a_bit("data", 30)
    assert "nothing was removed" in run("prune run --keep 1", code=1).stderr
    assert data("prune run --keep 2")["steps"] == [10]


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_an_export_imports_again(format):
    run(f"export run out --format {format} --step 20")
    run("import out new --step 1,000")
    assert torch.equal(checkpoint.load("new", step=1000)["model"]["w"], weights(20))


def test_export_passes_over_a_damaged_newest_checkpoint_aloud():
    flip_a_bit("data", 30)
    run("export run m.safetensors --step 30", code=1)
    assert "step 30" in run("export run m.safetensors").stderr
    assert torch.equal(safetensors.torch.load_file("m.safetensors")["w"], weights(20))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ls nowhere", "there is no folder"),
        ("ls nosuch://x", "cannot open nosuch://x"),
        ("verify .", "there is no checkpoint"),
        ("show run --step 15", "it has 30, 20, 10"),
        ("prune run --keep 0", "'0' must be at least 1"),
        ("prune run --keep-every 20", "give --keep too"),
        ("export run memory://out", "local files only"),
        ("export run out --entry optimizer", "choose from model, epoch"),
        ("import none.pt new", "cannot read none.pt"),
        ("import none.pt run", "give a new URL"),
        ("import none.pt new --tie head", "MISSING=KEY"),
    ],
)
def test_a_mistake_is_refused_by_name_and_changes_nothing(line, message):
    before = sorted(Path().rglob("*"))
    assert message in run(line, code=2).stderr
    assert sorted(Path().rglob("*")) == before


def test_looking_at_checkpoints_does_not_import_torch():
    script = (
        "import sys; from paft.cli.checkpoint import app\n"
        "for name in ('ls', 'show', 'verify', 'prune'): app([name, 'run'], standalone_mode=False)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
