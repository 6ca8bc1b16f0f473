import json

import pytest
from typer.testing import CliRunner

from paft import events
from paft.cli.main import app


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    return CliRunner().invoke(app, f"simulate {line}")


def projected(line):
    result = run(f"--json {line}")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_restarts_match_the_closed_form_that_is_printed_beside_them():
    projection = projected(
        "--gpus 8,192 --mtbi-gpu-hours 50K --strategy Restart --restart-seconds 600 "
        "--checkpoint-seconds 1800 --save-stall-seconds 30 --days 30 --seed 1"
    )
    assert projection["closed_form"] == pytest.approx(0.9178, abs=0.0001)
    assert projection["goodput"] == pytest.approx(0.9178, abs=0.01)


def test_the_text_calls_itself_a_projection_and_lists_its_assumptions():
    text = run("--gpus 1024 --runs 1 --repair-hours 12 --rack-mtbi-hours 5000").stdout
    assert text.startswith("Projected goodput")
    assert "returns as a spare after 12 h" in text
    assert "once in 5,000 rack-hours" in text


def test_a_trace_gives_the_faults_the_days_and_the_size(tmp_path):
    rows = [("a", 1, "fault_start"), ("b", 2, "fault_start"), ("a", 9, "fault_end")]
    keys = ("node_id", "event_time", "event_type")
    (tmp_path / "t.json").write_text(json.dumps([dict(zip(keys, r, strict=True)) for r in rows]))
    projection = projected("--trace t.json --gpus 640 --runs 1")
    assert (projection["days"], projection["faults"]) == (9, 2)
    assert projected("--trace t.json --trace-servers 100 --runs 1")["gpus"] == 800


def write_run(run_dir, with_fault):
    """Steps of a second on two replicas. A fault holds step 11 for 4 s more; 14 has both again."""
    log, now = events.EventLog(run_dir), 1000.0
    log.write(events.RunStarted(1, ["train.py"], 2, 1, time=now))
    log.write(events.Began(0, "a", "scratch", [0, 1], False, time=now))
    for step in range(1, 31):
        hit = with_fault and step == 11
        if hit:
            cause = events.Cause("killed", "SIGKILL")
            log.write(events.ReplicaLost(1, 1, step, cause, True, time=now))
        now += (seconds := 5.0 if hit else 1.0)
        if healed := with_fault and step == 14:
            log.write(events.Healed(1, 2, 13, [0], 0.5, time=now))
        replicas = 1 if with_fault and 11 <= step < 14 else 2
        log.write(events.Committed(step, replicas, 4, seconds, int(hit), int(healed), time=now))
    log.write(events.Finished(30, "done", time=now))
    log.write(events.RunEnded(0, time=now))
    log.close()


def test_costs_come_from_a_run_unless_they_are_given(tmp_path):
    write_run(tmp_path, with_fault=True)
    job = "--gpus 32768 --runs 1"
    for given in ("", "--restart-seconds 100"):
        measured = projected(f"{job} --costs-from . {given}")
        typed = projected(f"{job} --stall-seconds 4 {given or '--restart-seconds 8'}")
        assert measured["shares"] == pytest.approx(typed["shares"])


def test_a_run_with_nothing_to_measure_is_refused(tmp_path):
    write_run(tmp_path, with_fault=False)
    assert "had no fault and no checkpoint" in run("--gpus 64 --costs-from .").stderr


def test_the_plot_has_both_strategies_from_a_thousand_to_a_million_gpus(tmp_path):
    pytest.importorskip("matplotlib")
    points = projected("--gpus 32768 --replicas 8 --days 1 --runs 1 --plot g.svg")["by_size"]
    largest = {point["strategy"]: point["goodput"] for point in points if point["gpus"] == 2**20}
    assert largest["restart"] < 0.2 < 0.8 < largest["paft"]
    assert "restart from a checkpoint" in (tmp_path / "g.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "such as --gpus 32768"),
        ("--gpus 64 --days 0", "'0'"),
        ("--gpus 64 --checkpoint-seconds 0", "needs --save-stall-seconds 0"),
        ("--gpus 1e6 --days 1e5", "lower --days"),
        ("--gpus 64 --trace none.json", "cannot read the trace none.json"),
        ("--trace none.json --mtbi-gpu-hours 5", "drop --mtbi-gpu-hours"),
        ("--gpus 64 --trace-servers 5", "needs --trace"),
        ("--gpus 64 --costs-from nowhere", "nowhere does not exist"),
        ("--gpus 64 --plot g.docx", "must end in one of .png"),
        ("--gpus 64 --plot nowhere/g.png", "no folder nowhere"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(line, message):
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
