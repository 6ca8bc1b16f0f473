"""Where the coordinator keeps its state. ``open_store`` alone knows which kinds there are."""

from contextlib import suppress
from pathlib import Path

import msgspec

from paft.control.store.files import DirectoryStore, RunFolder
from paft.control.store.interface import Store

POINTER = "etcd.json"  # in the run directory of a job that uses etcd


class EtcdJob(msgspec.Struct, frozen=True):
    endpoints: tuple[str, ...]  # URLs
    name: str
    signature: str = ""  # of a launcher's command, to notice one under two names


def open_store(run: Path | RunFolder | EtcdJob) -> Store:
    if isinstance(run, EtcdJob):
        from paft.control.store.etcd import EtcdStore

        return EtcdStore(run.endpoints, run.name, run.signature)
    return DirectoryStore(run)


def pointed_to(run_dir: Path) -> EtcdJob | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((run_dir / POINTER).read_bytes(), type=EtcdJob)
    return None
