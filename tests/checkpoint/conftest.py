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
def disk():
    fsspec.register_implementation("faulty", Faulty, clobber=True)
    Faulty.disk = Disk()
    yield Faulty.disk
    Faulty.disk.open.set()
    Faulty.store.clear()
    Faulty.pseudo_dirs[:] = [""]
