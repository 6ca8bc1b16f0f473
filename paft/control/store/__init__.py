"""Where the coordinator keeps its state. ``open_store`` alone knows which kinds there are."""

from pathlib import Path

from paft.control.store.files import DirectoryStore, RunFolder
from paft.control.store.interface import Store


def open_store(run_dir: Path | RunFolder) -> Store:
    return DirectoryStore(run_dir)


def is_live(run_dir: Path) -> bool:
    return open_store(run_dir).is_live()
