"""What earlier releases stored still reports, and resumes as it would have there.

Each folder of stored/ has a program, what its release left after 6 steps, and that release's
report. `first` is of adb58c0, with kills, `third` of da59305, and `fourth` of the release after it.
The weights are those of 12 steps at the release.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paft import events
from paft.cli.main import app
from tests import jobs

STORED = Path(__file__).with_name("stored")
RELEASES = {
    "first": ([], [-15.946507453918457, -1.0998455286026, -0.780007004737854, -0.8859789967536926]),
    "second": (
        ["--buildings=2"],
        [-304.49298095703125, -280.0814514160156, -274.3223876953125, -301.7942199707031],
    ),
    "third": (
        ["--replicas=1"],
        [-107.9125747680664, -98.82289123535156, -144.55014038085938, -175.50393676757812],
    ),
    "fourth": ([], [-6.236693382263184, -5.949154376983643, -9.35805606842041, -8.486042976379395]),
}


def paft(*words):
    result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == 0, result.output
    return result.output


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in flat(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.slow
def test_a_run_directory_gives_the_report_that_it_gave(release, tmp_path):
    run = shutil.copytree(STORED / release / "run", tmp_path / "run")
    then = flat(json.loads((STORED / release / "report.json").read_text()))
    now = flat(json.loads(paft("report", run, "--json")))
    assert {key: now[key] for key in then} == pytest.approx(then)
    assert json.loads(paft("status", run, "--json"))["step"] == 6


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_resumes_with_the_same_samples_and_random_numbers(release, tmp_path):
    folder = shutil.copytree(STORED / release, tmp_path / "job")
    flags, weights = RELEASES[release]
    words = [sys.executable, "-m", "paft", "run", "--replicas=2", "--run-dir=run", *flags]
    run = jobs.finish(jobs.start([*words, "train.py", "12"], folder), folder)
    resumed = run.events(events.Began)[-1]
    assert (resumed.step, resumed.source) == (6, "storage")
    printed = run.output.partition("weights ")[2].splitlines()[0]
    assert json.loads(printed) == pytest.approx(weights, rel=1e-5)  # processors round differently
    report = json.loads(paft("report", folder / "run", "--json"))
    assert (report["launches"], report["step"]) == (2, 12)
