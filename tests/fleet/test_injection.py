import pytest

from paft import events
from paft.faults.kinds import Failpoint
from paft.fleet.worker import Release
from paft.protocol.signals import Lost, Severed
from tests.fleet.cluster import Cluster


def failpoints(cluster):
    parts = [part for _, part in cluster.assignments()]
    return {(p.replica, s.rank): s.failpoints for p in parts for s in p.ranks if s.failpoints}


def test_a_fault_fires_once_even_across_a_new_coordinator():
    fault = "kill:replica=1,rank=1,step=5,phase=vote"
    cluster = Cluster(replicas=2, replica_size=2, inject=[fault]).train()
    assert failpoints(cluster) == {(1, 1): (Failpoint(5, "vote"),)}
    life = cluster.life(1)
    cluster.hit(1, 5, "vote", rank=1)
    cluster.restart()
    cluster.exit(1, rank=1)
    assert [(action.life, action.rank) for action in cluster.breaks()] == [(life, 1)]
    assert len(cluster.of(events.Injected)) == 1
    assert cluster.of(Lost)[0].cause.injected
    assert cluster.life(1) > life
    assert not failpoints(cluster)


def test_the_first_replica_at_the_step_sets_off_a_kill_of_all():
    cluster = Cluster(replicas=3, inject=["kill:replica=all,step=5"]).train()
    cluster.hit(2, 5)
    assert cluster.hit(0, 5) == Release(disarm=True)
    assert sorted(action.life for action in cluster.breaks()) == cluster.lives()


def test_the_leader_is_whoever_leads_at_the_time():
    cluster = Cluster(replicas=2, inject=["kill:replica=leader,at=1s"]).train()
    cluster.hosts[0].states[cluster.life(1), 0] = {"leads": True}
    cluster.wait(0.8)
    assert not cluster.breaks()
    cluster.wait(5)
    assert [action.life for action in cluster.breaks()] == [cluster.life(1)]


@pytest.mark.parametrize(
    ("fault", "phase", "release"),
    [
        ("hang:", "forward", Release("hang")),
        ("gil:for=2s,", "forward", Release("gil", 2.0)),
        ("slow:by=50ms,", "forward", Release("slow", 0.05)),
        ("raise:", "forward", Release("raise")),
        ("flip:", "optimizer", Release("flip")),
    ],
)
def test_a_fault_that_needs_the_workers_help_comes_with_its_release(fault, phase, release):
    cluster = Cluster(replicas=2, inject=[f"{fault}replica=1,step=3"]).train()
    assert cluster.hit(1, 3, phase) == release
    assert cluster.hit(1, 4, phase) == Release(disarm=True)


def test_poison_fires_on_every_try():
    cluster = Cluster(replicas=2, inject=["poison:step=3"]).train()
    assert [cluster.hit(replica, 3).action for replica in (0, 1, 0)] == ["raise"] * 3


def test_a_seed_fixes_the_times_and_the_victims_of_random_faults():
    def victims(seed):
        cluster = Cluster(replicas=4, inject=[f"freeze:for=1ms,rate=0.2,times=5,seed={seed}"])
        cluster.train().wait(200)
        return [action.life for action in cluster.breaks()]

    assert len(victims(1)) == 5
    assert victims(1) == victims(1) != victims(2)


def test_injected_kills_retire_no_slot_and_are_no_crash_loop():
    cluster = Cluster(replicas=1, spares=1, inject=["kill:replica=0,every=1s"]).train()
    for count in range(1, 20):
        while len(cluster.breaks()) < count:
            cluster.wait(0.05)
        cluster.exit(0)
    assert {cluster.state("0/0"), cluster.state("0/1")} == {"active", "spare"}


def test_a_failed_rack_gives_way_to_the_reserve_and_is_checked_at_its_repair_time():
    racks = {"platform": "clemente", "slice": 2, "spares": 1, "racks": 2, "reserve_racks": 1}
    cluster = Cluster(inject=["fail:rack=1,at=1s,for=5s"], **racks).train()
    cluster.wait(5)
    assert (cluster.slots()[1], cluster.state("1/0")) == (["2/0", "2/1"], "quarantined")
    assert [lost.cause.kind for lost in cluster.of(Lost)] == ["slot"]
    cluster.wait(2)
    assert cluster.state("1/0") == "reserve"


def test_a_slot_that_fails_for_good_stays_out_across_a_new_coordinator():
    cluster = Cluster(replicas=2, inject=["fail:slot=0/1,step=2"]).train()
    cluster.hit(0, 2)
    assert not cluster.of(Lost)
    cluster.hit(1, 2)
    cluster.restart()
    cluster.wait(10)
    assert cluster.slots() == {0: ["0/0"]}


def test_a_cut_names_the_two_lives():
    cluster = Cluster(replicas=3, inject=["cut:replica=0,peer=2,at=0"]).train()
    cluster.wait()
    assert cluster.of(Severed) == [Severed(((cluster.life(0), cluster.life(2)),))]


def test_a_life_that_outlived_its_fault_dies_a_real_death_under_a_new_coordinator_too():
    cluster = Cluster(replicas=2, inject=["freeze:replica=1,at=0,for=100ms"]).train()
    cluster.wait(5)
    cluster.restart()
    cluster.exit(1)
    assert [lost.cause.injected for lost in cluster.of(Lost)] == [False]
