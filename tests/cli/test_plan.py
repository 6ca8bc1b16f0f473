import json

import pytest
from typer.testing import CliRunner

from paft.cli.main import app


def run(line):
    return CliRunner().invoke(app, f"plan {line}")


@pytest.mark.parametrize("line", ["32768 --platform clemente", "32,768 --platform CLEMENTE"])
def test_the_json_has_the_racks_and_the_gpus_provisioned(line):
    cluster = json.loads(run(f"--json --gpus {line}").stdout)
    assert (cluster["racks"], cluster["gpus_provisioned"]) == (523, 37_656)


def test_the_table_has_the_figures_and_their_assumptions():
    text = run("--gpus 32_768 --platform catalina").stdout
    for expected in ("523 (512 in service", "1,046 cabinets", "62.8 MW", "14.56", "Assumptions"):
        assert expected in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpus 32K", "'32K'"),
        ("--gpus 0", "'0'"),
        ("--gpus 64 --platform hopper", "unknown platform 'hopper'"),
        ("--gpus 32768 --replicas 1", "takes 512 racks"),
        ("--gpus 4 --replicas 5", "too few"),
        ("--gpus 64 --spares 72", "leave none"),
        ("--gpus 1e12", "the limit is"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
