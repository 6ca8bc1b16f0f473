"""A job whose hosts share only etcd and an S3 bucket."""

import json

import pytest

from paft import events
from tests.cluster import servers
from tests.end_to_end.faults.live import has

pytestmark = pytest.mark.cluster


@pytest.mark.timeout(600)
def test_a_job_grows_has_every_host_replaced_and_then_loses_all(job):
    services = job.add_host()
    where = job.share_nothing(services, servers.etcd(job, services))
    servers.s3(job, services)
    job.variables["CHECKPOINT_EVERY"] = "20"

    def launch(count=1):
        return [job.launch(job.add_host(), "--hosts", "2:4", *where) for _ in range(count)]

    first = launch(2)
    job.trains_on(2)
    first += launch(2)
    job.trains_on(4)

    later = launch()
    job.until(lambda: "waiting for one to leave" in job.output, "a host to stand by")
    first.sort(key=lambda launcher: job.hosts[launcher] is not job.coordinator)
    for turn, launcher in enumerate(first):
        job.scene()
        if turn % 2:
            job.lose(job.hosts[launcher])
        else:
            assert job.terminate(launcher) == 143
        job.wait(events.ReplicaLost)
        later += launch() if turn else []
        job.trains_on(4)
    assert len([event for event in job.log if isinstance(event, events.Began)]) == 1

    job.scene()
    stored = job.wait(events.Saving, kind="durable").step
    job.lose(*(job.hosts[launcher] for launcher in later))
    launch(2)
    began = job.wait(events.Began)
    assert (began.source, began.step >= stored) == ("storage", True)
    job.trains_on(2)
    job.finish()
    assert job.status(job.add_host(), *where)["state"] == "done"


def test_a_job_outlasts_wrong_hosts_and_an_absent_etcd_and_answers_commands(job):
    services, stranger = job.add_host(), job.add_host()
    where = job.share_nothing(services, servers.etcd(job, services))
    hosts = [job.add_host() for _ in range(2)]
    for host in hosts:
        job.launch(host, "--hosts", "1:3", *where)
    job.trains_on(2)
    job.scene()
    wrong_hosts_are_told_what_differs(job, stranger, where)
    assert not job.seen(events.ReplicaLost | events.ReplicaStarted)
    commands_need_no_shared_files(job, stranger, hosts, where)
    training_pauses_while_etcd_is_away(job, services, hosts)
    assert len([event for event in job.log if isinstance(event, events.Began)]) == 1
    an_operator_rolls_back_and_limits_power(job, stranger, where)
    job.finish()


def wrong_hosts_are_told_what_differs(job, host, where):
    def refusal(*flags, script=("train.py",), **variables):
        words = "paft", "run", "--hosts", "1:3", *where, *flags, *script
        return job.ask(host, *words, code=2, **variables)

    (host.disk / "other.py").write_text((host.disk / "train.py").read_text() + "# edited\n")
    assert "does not accept this host's PAFT_SECRET" in refusal(PAFT_SECRET="another")
    assert "set PAFT_SECRET" in refusal(PAFT_SECRET=None)
    assert "--job is mien, and the same command is running as the job mine" in refusal("--job=mien")
    assert "--hosts is 1:4, and the running job's is 1:3" in refusal("--hosts=1:4")
    assert "run as `train.py --lr=1`" in refusal(script=("train.py", "--lr=1"))
    assert "text of other.py differs" in refusal(script=("other.py",))


def commands_need_no_shared_files(job, stranger, hosts, where):
    follower = next(host for host in hosts if host is not job.coordinator)
    for host, run in (stranger, where), (follower, ["paft-runs/mine"]):
        status = job.status(host, *run)
        assert status["state"] == "live"
        assert [each["state"] for each in status["replicas"]].count("training") == 2
        assert json.loads(job.ask(host, "paft", "report", "--json", *run))
        job.ask(host, "paft", "drain", *run, "0/1")
        job.trains_on(1)
        job.ask(host, "paft", "drain", *run, "0/1", "--undo")
        job.trains_on(2)
    assert "does not exist" in job.ask(stranger, "paft", "status", *where, "--job=none", code=2)


def training_pauses_while_etcd_is_away(job, services, hosts):
    job.scene()
    job.net.cut(services.number, *(host.number for host in hosts))
    job.until(lambda: "; the job waits" in job.output, "the job to wait")
    job.net.mend()
    job.wait(events.Note, text=has("the job waited"))
    job.trains_on(2)
    assert not job.seen(events.ReplicaLost | events.CoordinatorStarted)


def an_operator_rolls_back_and_limits_power(job, host, where):
    job.scene()
    job.ask(host, "paft", "power", *where, "90%")
    job.wait(events.Power, modelled=True, ceiling=bool)
    job.ask(host, "paft", "rollback", *where, "--to", job.notes("step")[-1]["step"])
    assert job.wait(events.Began).rollback
    job.trains_on(2)


def test_etcd_may_ask_for_tls_and_a_certificate(job):
    services, host = job.add_host(), job.add_host()
    certificate, key = servers.certificate(job.folder, f"IP:{services.address}")
    url = f"https://{services.address}:2379"
    flags = f"--listen-client-urls={url}", f"--advertise-client-urls={url}", "--client-cert-auth"
    flags += f"--cert-file={certificate}", f"--key-file={key}", f"--trusted-ca-file={certificate}"
    servers.serve(job, services, "etcd", "--data-dir=/dev/shm/etcd", *flags)
    where = "--etcd", url, "--job", "mine"
    files = {"ETCDCTL_CACERT": certificate, "ETCDCTL_CERT": certificate, "ETCDCTL_KEY": key}
    (job.folder / "stop").touch()
    assert job.ended(job.launch(host, *where, **files)) == 0
    assert '"done"' in job.ask(host, "paft", "status", "--json", *where, **files)
    assert "certificate" in job.ask(host, "paft", "status", *where, code=2)
