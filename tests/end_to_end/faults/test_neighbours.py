"""A lone replica on loopback hosts loses its own, in the second job of its script."""

import shutil
import signal
from pathlib import Path

import pytest

from paft import events
from paft.checkpoint.memory.folder import find_folders
from paft.control import addresses
from tests import jobs
from tests.end_to_end.faults import two_jobs
from tests.end_to_end.faults.live import family, send


@pytest.mark.slow
def test_the_spare_takes_over_with_the_last_state_of_each_job(job):
    with addresses.reserve_port(addresses.LOOPBACK) as port:
        flags = ["--hosts=2", "--spares=1", f"--address={addresses.join(*port.getsockname())}"]
        home, spare = (
            job.start(
                jobs.command(job.folder, script=two_jobs.__file__, flags=[*flags, f"--host={host}"])
            )
            for host in range(2)
        )
        job.until((job.folder / "waited").exists, "both jobs' states to be pinned")
        (copies,) = Path("/dev/shm").glob(f"paft-launcher-{spare.pid}-*/memory/copies")

        def steps():
            found = find_folders(copies).items()
            return {(at, name.step) for (at, _), each in found for name in each.names().values()}

        job.until(lambda: steps() == {(0, 6), (1, 3)}, "their copies")
        job.scene()
        send(everyone := family(home), signal.SIGSTOP)
        send(everyone, signal.SIGKILL)
        job.ended(home)
        for folder in Path("/dev/shm").glob(f"paft-launcher-{home.pid}-*"):
            shutil.rmtree(folder)
        assert job.ended(spare) == 0
    assert [(began.step, began.source) for began in job.seen(events.Began)] == [(3, "memory")]
    assert [end["hash"] for end in job.notes("end")] == [two_jobs.main(job.folder)]
    assert not copies.parents[1].exists()
