"""The README's and the guide's code runs, and the docs' links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import jobs

PAGES = [*jobs.ROOT.glob("*.md"), *(jobs.ROOT / "docs").rglob("*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (jobs.ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_guides_commands_end_with_the_same_weights(tmp_path):
    (script,) = blocks("docs/guide/1-start.md", "python")
    (tmp_path / "train.py").write_text(script)
    alone, *faulty = blocks("docs/guide/1-start.md", "sh")[1].splitlines()
    lines = "\n".join([alone, "mv model.pt alone.pt", *faulty])
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    run = jobs.finish(jobs.start(["sh", "-ec", lines], tmp_path, PATH=path), tmp_path)
    assert run.rollbacks
    assert "goodput" in run.output
    ours, theirs = torch.load(tmp_path / "model.pt"), torch.load(tmp_path / "alone.pt")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_readmes_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (guide,), (loop,) = blocks("docs/guide/1-start.md", "python"), blocks("README.md", "python")
    losses = []

    def loss_fn(outputs, targets):
        loss = torch.nn.functional.mse_loss(outputs, targets)
        losses.append(loss.item())
        return loss

    exec(guide.partition("scheduler =")[0] + loop, {"loss_fn": loss_fn})
    assert len(losses) == 100 * 12 + 1  # the first step repeats a microbatch
    assert sum(losses[-12:]) < sum(losses[:12]) / 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            names = {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}
            assert anchor in names, f"{file}#{anchor}"


def test_the_architecture_page_names_files_that_exist():
    text = (jobs.ROOT / "docs" / "architecture.md").read_text()
    paths = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    missing = [p for p in paths if not any((jobs.ROOT / top / p).exists() for top in ("", "paft"))]
    assert paths
    assert not missing


@pytest.mark.slow
def test_a_job_imports_no_trainer():
    optional = "{'transformers', 'lightning', 'accelerate', 'datasets', 'torchdata', 'trl'}"
    code = f"import sys; from paft import *; sys.exit(bool({optional} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_help_imports_no_torch():
    code = "import sys, paft.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
