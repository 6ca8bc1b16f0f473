import json
import time

from typer.testing import CliRunner

from paft.cli.main import app
from tests.goodput.logs import Log, with_a_kill


def status(*arguments):
    return CliRunner().invoke(app, ["status", *map(str, arguments)])


def test_it_shows_the_step_the_replicas_the_racks_and_workers_text_as_text(tmp_path):
    with_a_kill(tmp_path, text="[/b]:x:\x1b[2J").slot("0/0", "active").slot(
        "0/1", "drained"
    ).finish()
    output = status(tmp_path).stdout
    for text in ("done, at step 24", "slot 0/1; 1 restart", "0  #D", r"[/b]:x:\x1b[2J"):
        assert text in output


def test_json_lists_every_slot(tmp_path):
    Log(tmp_path).launch().slot("0/0", "retired", reason="failed 3 times", host="a")
    [rack] = json.loads(status(tmp_path, "--json").stdout)["racks"]
    assert rack["slots"] == [
        {
            "slot": "0/0",
            "state": "retired",
            "host": "a",
            "replica": None,
            "reason": "failed 3 times",
        }
    ]


def test_watch_follows_a_live_run_and_returns_when_it_ends(tmp_path, monkeypatch):
    log = Log(tmp_path).launch()
    happenings = iter([log.commit, log.finish])
    monkeypatch.setattr("paft.control.store.files.DirectoryStore.is_live", lambda store: True)
    monkeypatch.setattr(time, "sleep", lambda seconds: next(happenings)())
    looks = map(json.loads, status(tmp_path, "--watch", "--json").stdout.splitlines())
    assert [(look["state"], look["step"]) for look in looks] == [
        ("live", 0),
        ("live", 1),
        ("done", 1),
    ]


def test_a_directory_without_a_log_is_refused(tmp_path):
    result = status(tmp_path)
    assert result.exit_code == 2
    assert "holds no events.jsonl" in result.stderr


def test_status_and_the_report_show_buildings_and_what_crossed_between_them(tmp_path):
    log = Log(tmp_path, buildings="aab").launch().commit(count=2, crossed=1500)
    log.lose(2).commit(replicas=2, crossed=0).restart(2).heal(2).commit(crossed=3000).finish()
    output = status(tmp_path).stdout
    assert "2 buildings: 3.0 kB crossed in the last step, 6.0 kB in this launch" in output
    assert "a  0 of 2 replicas training; slots 0/0, 0/1" in output
    report = CliRunner().invoke(app, ["report", str(tmp_path)]).stdout
    assert "6.0 kB crossed between buildings, 1.5 kB a step" in report
    assert ["b", "1", "1"] in map(str.split, report.splitlines())


def test_a_run_that_has_failed_or_crashed_gives_exit_code_1(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    log = Log(tmp_path).launch()
    assert status("~").exit_code == 1
    log.finish()
    assert status("~").exit_code == 0
