import json

import pytest
from typer.testing import CliRunner

from paft.cli.main import app
from tests.goodput.logs import with_a_kill


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_the_table_gives_goodput_the_parts_and_each_interruption(tmp_path):
    with_a_kill(tmp_path).finish()
    rows = [" ".join(line.split()) for line in report(tmp_path).stdout.splitlines()]
    assert rows[0] == "goodput 86.5% over 27.8 s"
    assert "retry 500 ms 1.8%" in rows
    assert "1 interruption; MTBI 0.0231 slot-hours" in rows
    assert "12.5 s 11 1 0/1 1.8 s 5.2 s killed: SIGKILL" in rows


def test_json_is_all_that_is_printed_even_when_a_page_is_written(tmp_path):
    with_a_kill(tmp_path).finish()
    data = json.loads(report(tmp_path, "--json", "--html", tmp_path / "page.html").stdout)
    assert data["goodput"] == pytest.approx(24 / 27.75)
    assert data["wall_seconds"] == pytest.approx(sum(data["parts"].values()))
    [loss] = data["interruptions"]
    assert (loss["cause"], loss["slot"], loss["cost_seconds"]) == ("killed", "0/1", 1.75)
    assert f">{loss['log']}<" in (tmp_path / "page.html").read_text()
    assert loss["log"] == "workers/replica1-life1-rank0.log"
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_a_workers_text_is_neither_markup_nor_an_escape_sequence(tmp_path):
    with_a_kill(tmp_path, text="[/b]:x:\x1b[2J").finish()
    assert r"[/b]:x:\x1b[2J" in report(tmp_path).stdout


def test_a_missing_run_or_an_unwritable_page_gets_one_line(tmp_path):
    result = report(tmp_path / "nowhere")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "nowhere does not exist" in result.stderr
    with_a_kill(tmp_path)
    result = report(tmp_path, "--html", tmp_path / "no" / "page.html")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert "cannot write" in result.stderr
