"""Serves a live run's accounts to Prometheus."""

import copy
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from paft.control.store import open_store, pointed_to
from paft.errors import UserError
from paft.events import SlotState
from paft.goodput.accounting import Accountant
from paft.goodput.log import ReplicaState
from paft.goodput.status import StatusReader

if TYPE_CHECKING:
    from prometheus_client import Metric


@contextmanager
def serve(run_dir: Path, port: int, host: str = "127.0.0.1") -> Iterator[int]:
    """Serve from a thread, and give the port. The log need not exist yet."""
    try:
        import prometheus_client
    except ImportError:
        raise UserError(
            "--metrics-port needs prometheus-client; run `pip install prometheus-client`."
        ) from None
    if not 0 <= port <= 65535:
        raise UserError(f"--metrics-port {port} is not a port; give one up to 65535.")
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(run_dir))
    try:
        server, thread = prometheus_client.start_http_server(port, host.strip("[] "), registry)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"cannot serve metrics on port {port} of {host}: {getattr(error, 'strerror', error)}; "
            "choose another --metrics-port or --metrics-address."
        ) from None
    except RuntimeError as error:  # its thread
        raise UserError(f"cannot serve metrics: {error}; raise `ulimit -u`.") from None
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _Collector:
    """Reads on in the log at each scrape, so that it costs nothing in between."""

    def __init__(self, run_dir: Path) -> None:
        self._accountant = Accountant(listed=0)
        self._status = StatusReader(open_store(pointed_to(run_dir) or run_dir))
        self._lock = threading.Lock()  # each scrape has its own thread

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        with self._lock:
            for event in self._status.read():
                self._accountant.add(event)
            report = copy.deepcopy(self._accountant).close(time.time())
            replicas = Counter(each.state for each in self._status.states.replicas.values())
            slots = Counter(each.state for each in self._status.slots.values())
            power = self._status.power
            housed = Counter((r.building, r.state) for r in self._status.states.replicas.values())

        yield GaugeMetricFamily("paft_goodput", "Productive over wall time", report.goodput)
        yield GaugeMetricFamily("paft_step", "The newest committed step", report.step)
        text = "The productive time that was spent in the items of maps"
        yield GaugeMetricFamily("paft_generating_seconds", text, report.generating_seconds)
        if report.mtbi_slot_hours is not None:
            yield GaugeMetricFamily(
                "paft_mtbi_slot_hours", "Mean time between interruptions", report.mtbi_slot_hours
            )
        for name, text, value in (
            ("wall_seconds", "Wall time", report.wall_seconds),
            ("commits", "Steps committed, including those lost later", report.commits),
            ("retried_steps", "Steps that were retried", report.retried_steps),
            ("lost_steps", "Steps undone by rollbacks and relaunches", report.lost_steps),
            ("rollbacks", "Rollbacks", report.rollbacks),
            ("checkpoints", "Checkpoints that became durable", report.checkpoints),
        ):
            yield CounterMetricFamily(f"paft_{name}", text, value)

        causes = CounterMetricFamily("paft_interruptions", "Interruptions", labels=["cause"])
        for cause, total in report.causes.items():
            causes.add_metric([cause], total.count)
        yield causes

        # The parts are gauges, as a rollback moves time from productive to lost_work.
        for name, text, label, values in (
            ("time_seconds", "Wall time by part", "part", report.parts.items()),
            ("replicas", "Replicas", "state", [(s, replicas[s]) for s in get_args(ReplicaState)]),
            ("slots", "Slots", "state", [(s, slots[s]) for s in get_args(SlotState)]),
        ):
            gauge = GaugeMetricFamily(f"paft_{name}", text, labels=[label])
            for key, amount in values:
                gauge.add_metric([key], amount)
            yield gauge

        if power:
            gauge = GaugeMetricFamily("paft_power_watts", "The job's devices", labels=["kind"])
            for kind in "ceiling", "limit", "draw", "rated":
                if (watts := getattr(power, f"{kind}_watts")) is not None:
                    gauge.add_metric([kind], watts)
            yield gauge

        if report.buildings:
            text = "Bytes that went from one building to another"
            yield CounterMetricFamily("paft_crossed_bytes", text, report.crossed_bytes)
            labels = ["building", "state"]
            gauge = GaugeMetricFamily("paft_building_replicas", "Replicas", labels=labels)
            for place in product(report.buildings, get_args(ReplicaState)):
                gauge.add_metric(place, housed[place])
            yield gauge
