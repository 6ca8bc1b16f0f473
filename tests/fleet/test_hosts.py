import msgspec
import pytest

from paft.events import Cause
from paft.protocol.signals import (
    Dismissed,
    Lost,
    Over,
    Overdue,
    Preempt,
    Resume,
    Retire,
    Severed,
    Silent,
)
from tests.fleet.cluster import Cluster, Host


def test_the_job_starts_without_a_late_host_and_grows_when_it_comes():
    cluster = Cluster(hosts=2, replicas=2, absent=[1])
    cluster.wait(2)
    assert cluster.slots() == {0: ["0/0"]}
    cluster.hosts[1].mute = False
    cluster.wait()
    assert cluster.slots() == {0: ["0/0"], 1: ["0/1"]}


def test_the_hosts_of_one_replica_are_told_where_its_rank_0_waits():
    cluster = Cluster(hosts=2, replicas=1, replica_size=4)
    (_, first), (_, second) = cluster.assignments()
    assert [[assigned.device for assigned in part.ranks] for part in (first, second)] == [
        [0, 1],
        [0, 1],
    ]
    assert (second.group, second.groups, second.rendezvous.port) == (1, 2, first.life)


def test_a_silent_host_is_dropped_within_three_seconds_and_its_old_workers_end_when_it_thaws():
    cluster = Cluster(hosts=2, replicas=2).train()
    life = cluster.life(1)
    cluster.hosts[1].mute = True
    cluster.wait(1.5)
    assert not cluster.of(Silent)
    cluster.wait(1)
    (silent,) = cluster.of(Silent)
    assert (silent.life, silent.cause.kind, cluster.state("0/1")) == (life, "host", "away")
    cluster.signal(Dismissed(life, silent.cause))
    cluster.hosts[1].mute = False
    cluster.wait()
    assert life not in cluster.lives()
    assert cluster.slots()[1] == ["0/1"]


def test_a_host_may_be_silent_for_as_long_as_the_flag_says_and_no_link_is_blamed():
    cluster = Cluster(hosts=2, replicas=2, more={"host_timeout": 10}).train()
    cluster.hosts[1].mute, cluster.hosts[0].unreachable = True, {1}
    cluster.wait(3)
    cluster.signal(Overdue(tuple(cluster.lives())))
    cluster.wait(6)
    assert not cluster.of(Silent) and not cluster.of(Severed)
    cluster.wait(1.5)
    assert cluster.of(Silent)


def test_the_first_hosts_names_for_the_run_hold_on_every_host_and_under_a_new_coordinator():
    cluster = Cluster(hosts=2, replicas=2).train()
    cluster.restart(on=1)
    assert [host.orders.names for host in cluster.hosts.values()] == [cluster.hosts[0].names] * 2


def test_the_only_launcher_is_waited_for():
    cluster = Cluster(replicas=2).train()
    cluster.hosts[0].mute = True
    cluster.wait(10)
    assert not cluster.of(Silent | Lost)


def test_a_launcher_that_starts_again_replaces_the_old_one():
    cluster = Cluster(hosts=2, replicas=2).train()
    life, old = cluster.life(1), cluster.hosts[1]
    cluster.hosts |= {1: Host(1, boot=1), "old": old}
    cluster.wait()
    assert [lost.life for lost in cluster.of(Lost)] == [life]
    assert cluster.life(1) > life
    assert "another launcher" in old.orders.exit_status.text


def test_a_launcher_with_other_flags_is_refused():
    cluster = Cluster(hosts=2, replicas=2, absent=[1])
    report = Host(1).report(msgspec.structs.replace(cluster.settings, min_replicas=2))
    _, send = cluster.supervisor.receive("host:1:0", report, cluster.now)
    assert "--min-replicas is 2, and the running job's is 1" in send.message.exit_status.text


def test_a_host_that_the_job_can_spare_leaves_on_sigterm():
    cluster = Cluster(hosts=2, replicas=2).train()
    life = cluster.life(1)
    cluster.hosts[1].leaving = True
    cluster.wait()
    assert [retire.life for retire in cluster.of(Retire | Preempt)] == [life]
    cluster.signal(Dismissed(life, Cause("drain", "leaving")))
    assert (cluster.hosts[1].orders.exit_status.code, cluster.exit_status) == (143, None)


def test_sigterm_to_a_host_that_the_job_needs_preempts_it_on_every_host():
    for leaving, min_replicas in (0, 1), (1, 2):
        cluster = Cluster(hosts=2, replicas=2, min_replicas=min_replicas).train()
        cluster.hosts[leaving].leaving = True
        cluster.wait()
        cluster.restart()
        assert cluster.of(Retire | Preempt) == [Preempt(), Preempt()]
        cluster.signal(Over("preempted", None, tuple(cluster.lives())))
        cluster.exit(0, code=143)
        cluster.exit(1, code=143)
        assert [host.orders.exit_status.code for host in cluster.hosts.values()] == [143, 143]


def lone_replica_preempted_by(*leaving):
    cluster = Cluster(hosts=3, min_hosts=2, replicas=1, replica_size=2, spares=1).train()
    for number in leaving:
        cluster.hosts[number].leaving = True
    cluster.wait()
    assert cluster.of(Retire | Preempt | Resume) == [Preempt()]
    return cluster


def store_and_exit(cluster, *, stops=False):
    cluster.signal(Over("preempted", None, tuple(cluster.lives()), stops=stops))
    for rank in range(2):
        cluster.exit(0, rank=rank, code=143)


@pytest.mark.parametrize("stored", [True, False])
def test_a_lone_replica_goes_on_from_a_host_that_leaves_to_the_spare(stored):
    cluster = lone_replica_preempted_by(1)
    if stored:
        store_and_exit(cluster)
    else:
        cluster.exit(0, rank=1)
    assert cluster.hosts[1].orders.exit_status.code == 143
    cluster.restart()
    assert cluster.of(Preempt | Resume) == [Preempt(), Resume()]
    assert (cluster.slots(), cluster.exit_status) == ({0: ["0/0", "0/2"]}, None)


@pytest.mark.parametrize(("leaving", "stops"), [((1, 2), False), ((0, 1), False), ((1,), True)])
def test_a_lone_replica_stays_preempted_with_no_room_or_once_it_has_stopped(leaving, stops):
    store_and_exit(cluster := lone_replica_preempted_by(*leaving), stops=stops)
    assert not cluster.of(Resume) and cluster.exit_status.code == 143


def test_a_host_behind_a_cut_link_gets_no_replica_until_its_probes_pass():
    cluster = Cluster(hosts=3, replicas=3).train()
    lives = cluster.lives()
    cluster.signal(Overdue(tuple(lives)))
    assert not cluster.of(Severed)

    cluster.wait(1)
    cluster.hosts[1].unreachable, cluster.hosts[2].unreachable = {2}, {1}
    cluster.signal(Overdue(tuple(lives)))
    assert cluster.of(Severed)[0].pairs == ((lives[1], lives[2]),)
    cluster.signal(Dismissed(lives[2], Cause("link", "cut")))
    cluster.wait(10)
    assert cluster.lives() == lives[:2]

    cluster.hosts[2].unreachable = set()
    cluster.wait(1.5)
    assert cluster.slots()[2] == ["0/2"]


def crawl(cluster, seconds):
    for _ in range(seconds):
        cluster.supervisor.congested(cluster.now)
        cluster.wait(1)


def test_a_host_whose_reports_wait_behind_a_slow_transfer_is_silent_only_once_that_stops():
    cluster = Cluster(hosts=2, replicas=2).train()
    cluster.hosts[1].mute = True
    crawl(cluster, 20)
    assert not cluster.of(Silent)
    cluster.wait(5)
    assert cluster.of(Silent)


def test_a_probe_that_is_lost_behind_a_slow_transfer_is_no_cut():
    cluster = Cluster(hosts=2, replicas=2).train()
    cluster.hosts[0].unreachable = {1}
    crawl(cluster, 1)
    cluster.signal(Overdue(tuple(cluster.lives())))
    assert not cluster.of(Severed)
    cluster.wait(5)
    cluster.signal(Overdue(tuple(cluster.lives())))
    assert cluster.of(Severed)
