"""The coordinator's host is lost, frozen and cut off."""

import signal

import pytest

from paft import events
from tests.cluster import servers

pytestmark = pytest.mark.cluster


def test_numbered_hosts_elect_through_their_run_directory(job):
    hosts = [job.add_host() for _ in range(4)]
    hosts[0].resolve({"node0": "127.0.1.1"})  # as on Debian
    flags = "--hosts", 3, "--run-dir", job.run_dir
    for host in hosts[:3]:
        job.launch(host, *flags, "--host", host.number, "--address", "node0:29600")
    job.trains_on(3)
    assert job.coordinator is hosts[0]
    its_host_is_lost_for_good(job)
    assert job.status(hosts[3], job.run_dir)["state"] == "live"
    job.launch(hosts[3], *flags, "--host", 0, "--address", "node3:29600")
    job.trains_on(3)
    its_host_is_frozen_past_the_election(job)
    its_host_is_cut_off_past_the_election(job)
    job.finish()
    assert len([event for event in job.log if isinstance(event, events.Began)]) == 1


def test_hosts_elect_through_an_etcd_that_has_lost_a_member(job):
    members = [job.add_host() for _ in range(3)]
    flags = "--hosts", "1:3", *job.share_nothing(members[2], servers.etcd(job, *members))
    for _ in range(3):
        job.launch(job.add_host(), *flags)
    job.trains_on(3)
    its_host_is_lost_for_good(job)
    job.launch(job.add_host(), *flags)
    job.trains_on(3)
    its_host_is_frozen_past_the_election(job)
    job.lose(members[0])
    its_host_is_cut_off_past_the_election(job)
    job.finish()
    assert len([event for event in job.log if isinstance(event, events.Began)]) == 1


def goes_on_without(job, host):
    job.wait(events.CoordinatorStarted, restarted=True)
    job.trains_on(2)
    assert job.coordinator is not host
    assert [kind for _, kind in job.losses()] == ["host"]


def its_host_is_lost_for_good(job):
    job.scene()
    job.lose(host := job.coordinator)
    goes_on_without(job, host)


def its_host_is_frozen_past_the_election(job):
    job.scene()
    (host := job.coordinator).signal(signal.SIGSTOP)
    goes_on_without(job, host)
    host.signal(signal.SIGCONT)
    job.trains_on(3)


def its_host_is_cut_off_past_the_election(job):
    job.scene()
    (host := job.coordinator).plug("down")
    goes_on_without(job, host)
    host.plug("up")
    job.trains_on(3)
