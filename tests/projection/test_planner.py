import math

import pytest

from paft.projection.planner import best_interval, layout_for, plan_cluster, restart_goodput


def test_32768_gpus_need_523_racks_and_37656_gpus():
    cluster = plan_cluster(32_768, layout_for(32_768, "clemente"))
    assert (cluster.racks, cluster.gpus_provisioned, cluster.buildings) == (523, 37_656, 2)
    assert cluster.gpus + cluster.spare_gpus + cluster.reserve_gpus == 37_656
    assert cluster.idle_share == pytest.approx(0.13, abs=0.001)
    assert cluster.power_megawatts == pytest.approx(523 * 0.135)
    assert cluster.job_swing_megawatts == pytest.approx((20.736, 27.648))
    assert cluster.replica_swing_megawatts == pytest.approx((0.0405, 0.054))


def test_a_catalina_rack_fills_two_cabinets():
    cluster = plan_cluster(64, layout_for(64, "catalina", reserve_racks=0))
    assert (cluster.racks, cluster.cabinets, cluster.power_megawatts) == (1, 2, 0.12)


def test_interruptions_follow_from_the_mtbi():
    cluster = plan_cluster(8192, layout_for(8192), mtbi_gpu_hours=8192 * 12)
    assert cluster.interruptions_per_day == pytest.approx(2)


def test_large_replicas_can_take_more_buildings_than_their_racks_would_fill():
    assert layout_for(3 * 9600).buildings == 2
    assert layout_for(3 * 9600, replicas=3).buildings == 3


def test_the_closed_form_is_the_textbook_one_and_does_not_overflow():
    expected = 900 / (5000 * math.exp(600 / 5000) * (math.exp(930 / 5000) - 1))
    assert restart_goodput(5000, 600, 900, 30) == pytest.approx(expected)
    assert restart_goodput(1, 10**6, 10**6, 10**6) == 0


@pytest.mark.parametrize(("gap", "stall"), [(6000, 10), (200, 60), (10**7, 0.05)])
def test_the_best_interval_beats_its_neighbours(gap, stall):
    best = best_interval(gap, stall)
    assert best == pytest.approx(math.sqrt(2 * gap * stall), abs=stall)
    at_best = restart_goodput(gap, 100, best, stall)
    assert all(restart_goodput(gap, 100, best * off, stall) < at_best for off in (0.95, 1.05))
