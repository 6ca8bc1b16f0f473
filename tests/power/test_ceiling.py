"""The supervisor and its controller, with hosts whose limits follow their orders at once."""

import pytest

from paft import events
from paft.fleet.messages import SetPower
from paft.power.ceiling import PowerError, parse
from paft.power.controller import Reading, Watts
from paft.protocol import signals
from tests.fleet.cluster import Cluster, Host

RANGE = Watts(200, 1000, 1000)


class Devices:
    def __init__(self, trouble=""):
        self.trouble, self.levels = trouble, []

    def __call__(self, order):
        if order and order.level is not None:
            self.levels.append(order.level)
        if not order or self.trouble:
            return order and Reading(trouble=self.trouble)
        return Reading(RANGE, self.levels[-1] if self.levels else None, self.limit)

    @property
    def limit(self):
        return RANGE.at(self.levels[-1]) if self.levels else 0


def capped(limit, hosts=2, **flags):
    more = {"power_limit": limit and parse(limit), "power_ramp": 2, "hang_timeout": 10}
    return Cluster(hosts=hosts, replicas=hosts, power=Devices, more=more, **flags)


def limits(cluster):
    return [host.power.limit for host in cluster.hosts.values()]


def ask(cluster, limit):
    while not (answer := cluster.ask(SetPower(parse(limit)))).error + answer.text:
        pass
    return answer


@pytest.mark.parametrize(
    ("text", "watts"), [("80kW", 8e4), (" 1.5 MW", 1.5e6), ("900w", 900), ("70%", 7), ("OFF", None)]
)
def test_a_limit_is_in_watts_or_a_share_of_the_rated_power(text, watts):
    assert parse(text).in_watts(10) == watts


@pytest.mark.parametrize("text", ["80", "5mW", "-1W", "nan%", "101%", ""])
def test_a_limit_that_could_be_misread_is_refused(text):
    with pytest.raises(PowerError, match=repr(text)):
        parse(text)


def test_limits_rise_from_the_least_once_steps_commit_and_never_move_faster_than_the_ramp():
    cluster = capped("1.6kW")
    cluster.wait(3)
    assert limits(cluster) == [200, 200]
    cluster.train().wait(2)
    assert limits(cluster) == [800, 800]
    assert "1.2 kW (60% of rated power); limits get there in 500 ms" in ask(cluster, "60%").text
    cluster.restart()
    cluster.wait(1)
    assert limits(cluster) == [600, 600]
    cluster.exit(0)
    cluster.exit(1, wait=2)
    assert limits(cluster) == [200, 200]
    ask(cluster, "off")
    cluster.wait(3.5)
    assert (limits(cluster), cluster.of(events.Power)[-1].limit) == ([1000, 1000], 2000)
    for host in cluster.hosts.values():  # each reports 20 times a second, and may be a tick behind
        levels = host.power.levels
        assert 0.49 < max(abs(a - b) for a, b in zip(levels, levels[20:], strict=False)) < 0.53


def test_a_capped_job_gets_as_much_longer_to_show_progress_as_its_limits_can_slow_it():
    cluster = capped("50%").train()
    assert cluster.of(signals.Configure)[-1].hang_timeout == 50
    ask(cluster, "off")
    cluster.wait(2.5)
    assert cluster.of(signals.Configure)[-1].hang_timeout == 10


def test_a_host_that_joins_waits_for_room_and_is_refused_if_there_can_be_none():
    cluster = capped("500W", hosts=3, min_hosts=1, absent=[1, 2])
    cluster.wait(2.5)
    cluster.train().wait(2)
    assert limits(cluster) == [500, 0, 0]
    cluster.hosts[1].mute = False
    for _ in range(30):
        cluster.wait(0.05)
        assert sum(limits(cluster)) <= 500
    assert limits(cluster) == [250, 250, 0]
    cluster.hosts[1].mute = True
    cluster.restart()
    cluster.wait(1)
    assert limits(cluster) == [250, 250, 0]
    cluster.hosts[1].mute = cluster.hosts[2].mute = False
    cluster.wait()
    assert "500 W is below the 600 W (20%)" in cluster.hosts[2].orders.power.refusal


def test_a_host_that_is_late_keeps_its_part_of_the_ceiling():
    cluster = capped("1kW", absent=[1])
    cluster.wait(2.5)
    cluster.train().wait(2)
    assert limits(cluster) == [500, 0]
    cluster.hosts[1] = Host(1)
    cluster.hosts[1].power = Devices()
    cluster.wait()
    assert cluster.hosts[1].power.levels[0] == cluster.hosts[0].power.levels[-1]


def test_a_ceiling_that_cannot_be_kept_ends_a_launch_and_leaves_a_running_job_as_it_is():
    refused = capped("10%").exit_status
    assert (refused.code, "10% is below the 400 W (20%)" in refused.text) == (2, True)
    cluster = capped(None).train()
    assert "give at least that" in ask(cluster, "399W").error
    cluster.hosts[1].power.trouble = "that needs root"
    assert ask(cluster, "50%").error == "host 1 (node1): that needs root"
    assert not any(host.orders.power or host.orders.exit_status for host in cluster.hosts.values())
    assert set(cluster.hosts[0].power.levels) == {1}
