import sys
import threading
import time
from http.client import HTTPConnection

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from paft import events
from paft.errors import UserError
from paft.goodput.views.metrics import serve
from tests.goodput.logs import Log


def scrape(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    connection.close()
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_scrapes_follow_the_log_from_before_it_exists(tmp_path):
    with serve(tmp_path, 0) as port:
        assert scrape(port)["paft_step",] == 0
        log = Log(tmp_path)
        log.now = time.time() - 100
        log.launch().slot("0/3", "spare").commit(count=10)
        log.lose(1).commit(3, replicas=2, retries=1)
        first = scrape(port)
        log.lose(0).lose(2).begin(5, after=1)
        second = scrape(port)
    assert first["paft_interruptions_total", "killed"] == first["paft_retried_steps_total",] == 1
    assert first["paft_time_seconds", "retry"] == pytest.approx(2)
    assert first["paft_replicas", "training"] == 2
    assert first["paft_slots", "spare"] == 1
    assert first["paft_goodput",] == pytest.approx(11 / first["paft_wall_seconds_total",])
    assert (second["paft_step",], second["paft_lost_steps_total",]) == (5, 6)
    assert second["paft_time_seconds", "retry"] == pytest.approx(2)
    assert all(second[key] >= value for key, value in first.items() if key[0].endswith("_total"))


def test_they_listen_on_loopback_or_where_they_are_told(tmp_path):
    with serve(tmp_path, 0) as first, serve(tmp_path, 0, "127.0.0.7") as second:
        listeners = {each.laddr for each in psutil.Process().net_connections()}
    assert {("127.0.0.1", first), ("127.0.0.7", second)} <= listeners


def test_the_names_are_those_that_dashboards_rely_on(tmp_path):
    with serve(tmp_path, 0) as port:
        log = Log(tmp_path)
        log.launch().commit(count=2).lose(1).commit(3, replicas=2, retries=1)
        names = {name for name, *_ in scrape(port)}
    gauges = "goodput generating_seconds step mtbi_slot_hours time_seconds replicas slots"
    counters = "wall_seconds commits retried_steps lost_steps rollbacks checkpoints interruptions"
    pinned = [*gauges.split(), *(f"{name}_total" for name in counters.split())]
    assert names == {f"paft_{name}" for name in pinned}


def test_it_listens_on_loopback_only_and_leaves_nothing_behind(tmp_path):
    def addresses(port):
        sockets = psutil.Process().net_connections()
        return [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]

    threads = set(threading.enumerate())
    with serve(tmp_path, 0) as port:
        assert addresses(port) == ["127.0.0.1"]
    assert addresses(port) == []
    assert set(threading.enumerate()) <= threads


def test_a_port_that_is_taken_or_impossible_is_refused_by_number(tmp_path):
    with serve(tmp_path, 0) as port, pytest.raises(UserError, match=f"{port}.*in use"):
        serve(tmp_path, port).__enter__()
    with pytest.raises(UserError, match="70000 is not a port"):
        serve(tmp_path, 70_000).__enter__()


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(UserError, match="pip install prometheus-client"):
        serve(tmp_path, 0).__enter__()


def test_a_job_with_buildings_and_a_ceiling_has_metrics_of_those(tmp_path):
    with serve(tmp_path, 0) as port:
        Log(tmp_path, buildings="aab").launch().commit(count=2, crossed=5).lose(2).add(
            events.Power(None, 900, 880, 2100)
        )
        found = scrape(port)
    assert found["paft_crossed_bytes_total",] == 10
    assert found["paft_building_replicas", "a", "training"] == 2
    assert found["paft_building_replicas", "b", "down"] == 1
    assert found["paft_power_watts", "draw"] == 880
