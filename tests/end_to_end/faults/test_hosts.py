"""Jobs on several hosts, with the coordinator apart: silence, partitions and lost memory."""

import signal
import socket

import pytest

from paft import events
from tests.end_to_end.faults import network
from tests.end_to_end.faults.live import family, has, send

COORDINATOR = 3  # its host in the network, after the launchers'


def test_a_job_outlives_its_coordinator_a_silent_host_and_a_hosts_memory(job):
    with socket.socket() as holder:  # keeps the port for the next coordinator
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        coordinator = job.paft("coordinator", job.run_dir, "--address", address)
        for host in range(2):
            job.launch("--hosts", 2, "--host", host, "--coordinator", address, snapshot_every=2)
        job.trains_on(2)
        a_coordinator_apart_is_restarted(job, coordinator, address)
        a_silent_host_is_dropped_and_fenced_when_it_thaws(job, job.launchers[1])
        the_other_hosts_memory_serves_a_rollback(job)
        job.finish()


def a_coordinator_apart_is_restarted(job, coordinator, address):
    job.scene()
    job.kill(coordinator)
    job.paft("coordinator", job.run_dir, "--address", address)
    job.wait(events.CoordinatorStarted, restarted=True)
    job.trains_on(2)
    assert not job.losses() + job.seen(events.Began)


def a_silent_host_is_dropped_and_fenced_when_it_thaws(job, launcher):
    job.scene()
    everyone = family(launcher)
    send(everyone, signal.SIGSTOP)
    lost = job.wait(events.ReplicaLost)
    assert lost.cause.kind == "host"
    job.trains_on(1)
    stale = job.worker(lost.replica)
    stale.resume()  # before its launcher, which would end it: the protocol alone must fence it
    job.until(lambda: stale.status() == "zombie", "the thawed worker to leave")
    assert job.notes("step", pid=stale.pid)[-1]["step"] <= lost.step
    send(reversed(everyone), signal.SIGCONT)
    job.trains_on(2)
    assert not job.seen(events.Began)


def the_other_hosts_memory_serves_a_rollback(job):
    leader = next(note for note in reversed(job.notes("step")) if note["leads"])
    worker = job.worker(leader["replica"])
    (leading,) = [launcher for launcher in job.launchers if worker in family(launcher)]
    step = job.hold()
    job.scene()
    job.kill_workers(wipe=[leading])
    job.release()
    began = job.wait(events.Began)
    assert (began.source, began.rollback) == ("memory", True)  # and there is no storage
    assert began.step >= step - 4
    (holder,) = began.replicas
    kept = 1 - job.launchers.index(leading)
    assert job.wait(events.ReplicaStarted, replica=holder).slots == [f"0/{kept}"]
    job.trains_on(2)


@pytest.fixture
def net(tmp_path):
    made = network.Network(tmp_path, 5)
    yield made
    made.close()


@pytest.mark.cluster
def test_partitions_leave_one_history(net, job):
    places = [f"{net.address(host)}:29600" for host in (COORDINATOR, COORDINATOR + 1)]

    def coordinate(index):
        prefix = net.hosts[COORDINATOR + index].network_prefix
        return job.paft("coordinator", job.run_dir, "--address", places[index], prefix=prefix)

    first = coordinate(0)
    for host in range(3):
        flags = "--hosts", 3, "--host", host, "--coordinator", ",".join(places)
        job.launch(*flags, prefix=net.hosts[host].network_prefix)
    job.trains_on(3)
    a_cut_between_two_replicas_costs_one_of_them(job, net)
    a_host_that_is_cut_off_cannot_train_on(job, net)

    job.scene()  # A coordinator that is cut off gives way to one on another host.
    net.cut(COORDINATOR, 0, 1, 2)
    coordinate(1)
    assert job.ended(first) == 1
    job.trains_on(3)
    assert not job.seen(events.Began) + job.seen(events.Note, text=has("regrouping"))
    job.finish()


def a_cut_between_two_replicas_costs_one_of_them(job, net):
    job.scene()
    net.cut(0, 1)
    job.wait(events.Note, text=has("gets no replica until it can reach"))
    job.trains_on(2)
    assert [kind for _, kind in job.losses()] == ["link"]
    assert not job.seen(events.ReplicaStarted)  # it would only be cut off again
    net.mend()
    job.trains_on(3)


def a_host_that_is_cut_off_cannot_train_on(job, net):
    job.scene()
    net.cut(2, 0, 1, COORDINATOR)
    lost = job.wait(events.ReplicaLost)
    stale = job.worker(lost.replica)
    job.trains_on(2)
    net.mend()
    job.trains_on(3)
    assert job.losses() == [(lost.replica, "host")]
    assert not stale.is_running()
    assert job.notes("step", pid=stale.pid)[-1]["step"] <= lost.step
