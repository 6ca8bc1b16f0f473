"""Two nodes under torchrun, and two that have only IPv6."""

import pytest

pytestmark = pytest.mark.cluster


def torchrun(job, *words):
    for host in job.add_host(), job.add_host():
        host.resolve({host.name: "127.0.1.1"})  # as on Debian
        flags = "--nnodes=2", f"--node-rank={host.number}", "--master-addr=node0"
        job.launchers.append(job.run(host, "torchrun", *flags, *words, "train.py"))


def test_launchers_under_torchrun_find_each_other(job):
    torchrun(job, "-m", "paft", "run", "--run-dir", job.run_dir)
    job.trains_on(2)
    job.finish()


def test_a_bare_script_trains_under_torchrun(job):
    torchrun(job)
    job.wait_for_note("step", step=5)
    job.finish()
    assert len(job.notes("end")) == 2


@pytest.mark.parametrize("job", [True], indirect=True, ids=["IPv6"])
def test_hosts_that_have_only_ipv6_train_and_elect(job):
    flags = "--hosts", "1:2", "--address", "node0:29600", "--run-dir", job.run_dir
    for _ in range(2):
        job.launch(job.add_host(), *flags)
    job.trains_on(2)
    job.lose(job.coordinator)
    job.trains_on(1)
    job.finish()
    assert not job.redone()
