"""One sharded replica loses hosts for good, and has only their neighbours' memory to go on."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

from paft import events
from paft.checkpoint.memory.folder import SnapshotFolder
from tests.checkpoint.ranks import on_ranks
from tests.cluster import sharded
from tests.end_to_end.faults.live import has

pytestmark = pytest.mark.cluster
RANKS = 4


def test_one_replica_outlives_three_hosts_with_no_storage(job):
    shutil.copy(sharded.__file__, job.cwd / "train.py")
    flags = "--hosts", "4:5", "--run-dir", job.run_dir, "--replicas", 1
    flags += "--replica-size", RANKS, "--spares", 1
    for _ in range(RANKS + 1):
        job.launch(job.add_host(), *flags)
    job.trains_on(1)
    with job.storage_away():
        lose(job, job.coordinator, flags)
        job.trains_on(1)
        (job.folder / "hold").touch()
        lose(job, home_of(job, rank=2), flags)  # which has the copy of rank 1's shard too
        # No step is taken, so only the copies that are made anew can serve the next loss.
        job.until(lambda: is_spread(job), "every shard to be on two hosts again")
        lose(job, home_of(job, rank=1), flags)
        (job.folder / "hold").unlink()
        job.trains_on(1)
    assert job.status(alive(job)[0], job.run_dir)["host_steps_at_risk"] in (2, 3)
    (job.folder / "stop").touch()
    assert {job.ended(each) for each in job.launchers if job.hosts[each] in alive(job)} == {0}
    assert not [path for host in alive(job) for path in shared_memory(host).iterdir()]
    assert len([event for event in job.log if isinstance(event, events.Began)]) == 4
    ends = sorted(job.notes("end"), key=lambda note: note["rank"])
    (folder := job.folder / "undisturbed").mkdir()
    assert [end["hash"] for end in ends] == on_ranks(RANKS, sharded.main, folder, ends[0]["steps"])


def lose(job, host, flags):
    """For good. Another machine takes its place among the job's hosts."""
    job.scene()
    job.lose(host)
    began = job.wait(events.Began)
    before = job.log[: job.log.index(began)]
    reached = [event for event in before if isinstance(event, events.Began | events.Committed)][-1]
    assert began.source == "memory" and began.lost_steps == reached.step - began.step <= 2
    job.launch(job.add_host(), *flags)
    job.wait(events.Note, text=has("has joined"))


def alive(job):
    return [host for host in job.net.hosts if Path(f"/proc/{host.pid}").exists()]


def shared_memory(host):
    return Path(f"/proc/{host.pid}/root/dev/shm")


def held(host, rank):
    folders = shared_memory(host).glob(f"paft-launcher-*/memory/**/rank-{rank}-of-{RANKS}")
    return {name for path in folders for name in SnapshotFolder(path).names().values()}


def home_of(job, rank):
    slot = [e for e in job.log if isinstance(e, events.ReplicaStarted)][-1].slots[rank]
    name = [e for e in job.log if isinstance(e, events.SlotChanged) and e.slot == slot][-1].host
    return next(host for host in alive(job) if name.startswith(f"{host.name}-"))


def is_spread(job):
    counts = [Counter(n for host in alive(job) for n in held(host, rank)) for rank in range(RANKS)]
    return any(all(count[name] > 1 for count in counts) for name in counts[0])
