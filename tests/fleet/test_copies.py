"""Which snapshots are copied to which host, and what is said of a lost host's cost."""

import pytest

from paft import events
from paft.fleet.copies import Copies
from paft.fleet.topology.neighbours import Place, pair_off
from paft.protocol import signals
from paft.protocol.history import Rollback
from tests.fleet import lost_hosts
from tests.fleet.lost_hosts import World

QUICK = {"step": 0.5, "copy": 0.01, "drops": 0}
LONE = {"replica_size": 2, "spares": 1, "hosts": 3}


def protected(**options):
    world = World(**QUICK | LONE | options)
    world.until(lambda: world.safe and world.step > 4, "copies")
    return world


def said(world):
    return [event.text for event in world.of(events.AtRisk) if event.text]


def test_no_lost_host_costs_the_pinned_state():
    lost_hosts.check(range(8))


def test_the_simulation_catches_ranks_that_ignore_their_pins(monkeypatch):
    monkeypatch.setattr(lost_hosts.SnapshotStore, "_pinned", lambda _: set())
    with pytest.raises(AssertionError, match="a loss would cost more"):
        protected(copy=1.5, step=0.1).wait(5)


def test_the_simulation_catches_a_state_that_is_let_go_too_soon(monkeypatch):
    settle = Copies._settle

    def hurry(self, view, job, keeping):
        view.machines = lambda hosts: {0, 1}
        try:
            return settle(self, view, job, keeping)
        finally:
            del view.machines

    monkeypatch.setattr(Copies, "_settle", hurry)
    with pytest.raises(AssertionError, match="a loss would cost more"):
        protected(copy=1.5, step=0.1).wait(5)


@pytest.mark.parametrize("level", range(3))
def test_a_neighbour_is_as_far_away_as_can_be_and_serves_one_host(level):
    places = {
        host: Place(str(host // 8 * (level == 0)), host // 4 * (level < 2), str(host // 2))
        for host in range(16)
    }
    pairs = pair_off(places)
    assert sorted(pairs) == sorted(pairs.values()) == list(places)
    assert all(places[host][level] != places[other][level] for host, other in pairs.items())
    assert not pair_off(dict.fromkeys(range(4), places[0]))


def test_replicas_on_hosts_of_their_own_send_nothing_until_one_has_no_slots():
    world = World(**QUICK, replicas=2, replica_size=2, hosts=4).train()
    world.wait(15)
    assert world.step > 20 and not world.sent and not world.of(events.AtRisk)
    world.lose(world.hosts[3])
    world.wait(3)
    world.signal(signals.Dismissed(2, events.Cause("host", "silent")))
    world.wait(5)
    assert not world.sent
    world.until(lambda: world.safe, "copies")
    world.replace(3)
    world.until(lambda: len(world.lives()) == 2, "the second replica")
    assert any(host.copies for host in world.alive)  # it has not healed yet
    world._check = lambda: None  # the second replica protects the job from here on
    world.train().wait()
    assert not any(
        host.copies or store.files.pins for host in world.alive for store in stores(host)
    )
    assert world.of(events.AtRisk)[-1].steps == 0


def test_replicas_that_both_restart_are_told_of_each_others_shards():
    world = World(**QUICK, replicas=2, replica_size=2, hosts=4).train()
    world.wait(2)
    assert not world.hosts[2].orders.copies.sources
    world.is_held = True
    world.exit(0, wait=0)
    world.exit(1, wait=2)
    assert world.hosts[2].orders.copies.sources == {0: [world.hosts[0].address]}
    assert not world.sent


def stores(host):
    return host.stores.values()


def test_the_steps_at_risk_are_two_on_a_quick_link_and_bound_the_loss_on_a_slow_one():
    world = protected()
    assert world.of(events.AtRisk)[-1].steps == 2 and not said(world)
    world.copy_seconds = 8
    for _ in range(400):
        world.wait(0.1)
        assert world.step - world.protected().step <= world.of(events.AtRisk)[-1].steps + 1
    assert 10 < world.of(events.AtRisk)[-1].steps < 50


def test_a_sharded_job_with_no_second_host_says_once_what_its_loss_would_cost():
    world = World(**QUICK, replica_size=2)
    world.wait(5)
    (text,) = said(world)
    assert "no second host" in text and text.endswith("since a checkpoint, up to 1,000")


def test_a_neighbour_with_no_room_is_named_once_and_tried_again():
    world = protected()
    world.hosts[1].refuses, world._check, world.safe = "has no room", lambda: None, None
    world.wait(10)
    assert not world.hosts[0].told.keeping[0].anchor  # whose buffer may be needed
    del world._check
    (text,) = said(world)
    assert text.startswith("host 1 (node1) has no room. A lost host would cost the steps since")
    assert world.of(events.AtRisk)[-1].steps == 1000
    world.hosts[1].refuses = ""
    world.until(lambda: world.safe, "copies")
    assert "has a copy" in said(world)[-1] and world.of(events.AtRisk)[-1].steps < 1000


def test_a_silent_host_is_awaited_if_nothing_can_take_its_place():
    world = protected(spares=0, hosts=2)
    world.lose(world.hosts[1])
    world.wait(10)
    assert world.of(signals.Silent) and not world.of(signals.Lost)


def test_a_silent_host_is_awaited_by_a_job_that_is_being_preempted():
    world = protected()
    world.hosts[0].leaving, world.is_held = True, True
    world.until(lambda: world.of(signals.Preempt), "the preemption")
    world.lose(world.hosts[1])
    world.wait(10)
    assert world.of(signals.Silent) and not world.of(signals.Lost)


def test_a_host_and_its_neighbour_together_cost_the_copies():
    world = protected(replica_size=3, spares=2, hosts=5)
    world.lose(world.hosts[1])
    world.lose(world.hosts[2])
    world.until(lambda: len(world.restores) == 2, "a restart")
    assert world.restores[-1][0] == "storage"
    world.until(lambda: world.safe, "copies")


def test_copies_of_steps_that_a_rollback_has_undone_are_dropped(monkeypatch):
    world = protected()
    world.is_held, world._check = True, lambda: None
    undone = lost_hosts.replace(lost_hosts.JOB, rollbacks=(Rollback(2, 1, 0),))
    monkeypatch.setattr(lost_hosts, "JOB", undone)
    world.wait(1)
    assert not any(host.copies for host in world.alive)


def test_a_new_launch_keeps_the_copies_of_the_launchers_that_are_left():
    world = protected()
    step, world.safe, world.stored, world.epoch = world.step, None, None, 0
    world.replace(0)
    world.holder, world.life_at_work, world.now = world.hosts[0].sender, None, 0.0
    world.supervisor = lost_hosts.Supervisor(1, None, 0.0, world.holder)
    for host in world.alive:
        host.orders = lost_hosts.replace(host.orders, assignments=())
    world.until(lambda: len(world.restores) == 2, "the new launch")
    assert world.restores[-1][0] == "memory" and world.first >= step - 2
