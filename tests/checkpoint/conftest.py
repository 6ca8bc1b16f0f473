import secrets

import fsspec
import pytest

from tests.checkpoint.disks import Disk, Faulty


@pytest.fixture
def url():
    """Storage in this process, which spares a test the start of a writer process."""
    url = f"memory://{secrets.token_hex(4)}"
    yield url
    filesystem = fsspec.filesystem("memory")
    if filesystem.exists(url):
        filesystem.rm(url, recursive=True)


@pytest.fixture
def no_pauses(monkeypatch):
    """Ask storage again as often as ever, but at once."""
    monkeypatch.setattr("paft.checkpoint.timing.DOUBT_PAUSES", (0, 0))
    monkeypatch.setattr("paft.checkpoint.timing.FIRST_RETRY", 0.001)
    monkeypatch.setattr("paft.checkpoint.timing.LONGEST_RETRY", 0.001)


@pytest.fixture
def new():
    """Makes jobs' checkpointers, and closes them."""
    from tests.checkpoint.jobs import make

    made = []
    yield lambda *args, **options: made.append(make(*args, **options)) or made[-1]
    for one in made:
        one.close()


@pytest.fixture
def disk():
    fsspec.register_implementation("faulty", Faulty, clobber=True)
    Faulty.disk = Disk()
    yield Faulty.disk
    Faulty.disk.open.set()
    Faulty.store.clear()
    Faulty.pseudo_dirs[:] = [""]
