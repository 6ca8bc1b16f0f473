"""paft works as users install it: outside the checkout, beside a checkpoint.py of their own."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from paft import events
from tests import jobs
from tests.project.test_docs import blocks

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def files_under(folder):
    return {
        str(path.relative_to(folder)) for path in (folder / "paft").rglob("*") if path.is_file()
    }


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_working_package(tmp_path):
    source = tmp_path / "source"
    for name in ("paft", "checkpoint"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(jobs.ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(jobs.ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *words], check=True)

    def install(what, target):
        subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "-t", target, what], check=True)

    install(f"git+{source.as_uri()}", tmp_path / "from git")
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("paft-*.whl")
    site = tmp_path / "from wheel"
    install(wheel, site)
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()} == {
        "paft",
        wheel.name.partition("-py3")[0] + ".dist-info",
    }
    assert files_under(site) == files_under(tmp_path / "from git")
    assert {"paft/py.typed", "paft/checkpoint/job_checkpointer.py"} <= files_under(site)

    folder = tmp_path / "my project"
    folder.mkdir()
    (folder / "checkpoint.py").write_text("OWN = 'the user has a checkpoint.py'\n")
    (script,) = blocks("docs/guide/1-start.md", "python")
    ending = "import checkpoint\nprint(checkpoint.OWN, paft.__file__)\n"
    (folder / "train.py").write_text(script + ending)
    flags = ["--replicas", "2", "--run-dir", "run", "--inject", "kill:replica=all,step=50"]
    command = [site / "bin" / "paft", "run", *flags, "train.py"]
    run = jobs.finish(jobs.start(command, folder, PYTHONPATH=str(site)), folder)
    assert f"the user has a checkpoint.py {site}" in run.output
    assert run.rollbacks
    assert [news.step for news in run.events(events.Saving) if news.kind == "durable"] == [100]
