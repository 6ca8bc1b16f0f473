"""The checkpointers that are compared, behind one interface."""

import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save

from paft.checkpoint import Checkpointer
from scripts.benchmarks.checkpoint_states import Live
from scripts.benchmarks.paced_storage import paced

Wait = Callable[[], object]
"""Returns when the checkpoint is durable."""

TORCH_CHECKPOINTING = "torch-checkpointing==0.1.1"


class Paft:
    def __init__(self, url: str, live: Live, **options: Any) -> None:
        self.saver = Checkpointer(url, keep=1, **options)
        self._live = live
        self._steps = itertools.count()

    def save(self, overlap: bool = True) -> Wait:
        return self.saver.save(next(self._steps), self._live.state, overlap=overlap).result

    def load(self) -> None:
        self.saver.restore(self._live.state)

    def tidy(self) -> None:
        self.saver.wait()  # It prunes after each save.

    def close(self) -> None:
        self.saver.close()


class _Peer:
    def __init__(self, folder: Path, live: Live) -> None:
        self._folder = folder
        self._live = live
        self._step = 0

    @property
    def _newest(self) -> Path:
        return self._folder / str(self._step)

    def tidy(self) -> None:
        shutil.rmtree(self._folder / str(self._step - 1), ignore_errors=True)


class DefaultDcp(_Peer):
    def save(self) -> Wait:
        self._step += 1
        saving: Any = async_save(self._live.dicts(), checkpoint_id=self._newest)
        wait: Wait = saving.result
        return wait

    def close(self) -> None:
        pass


class BestDcp(_Peer):
    """A writer process, a reused stager on shared memory, two threads and a cached plan."""

    def __init__(self, folder: Path, live: Live, cuda: bool, slow: bool = False) -> None:
        super().__init__(folder, live)
        self._slow = slow
        self._planner = DefaultSavePlanner(enable_plan_caching=True)
        self._stager = DefaultStager(StagingOptions(cuda, True, True, cuda))

    def save(self) -> Wait:
        self._step += 1
        writer = FileSystemWriter(self._newest, thread_count=2)
        if self._slow:
            writer = FsspecWriter(paced(self._newest), thread_count=2, sync_files=False)
        saving: Any = async_save(
            self._live.dicts(),
            storage_writer=writer,
            planner=self._planner,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            async_stager=self._stager,
        )
        wait: Wait = saving.upload_completion.result
        return wait

    def load(self) -> None:
        load(self._live.dicts(), checkpoint_id=self._newest)

    def close(self) -> None:
        self._stager.close()


class TorchCheckpointing(_Peer):
    """Its defaults, but for direct I/O, which fails on ext4. It syncs no file, so `wait` does."""

    def __init__(self, folder: Path, live: Live) -> None:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(folder, live)
        folder.mkdir()
        storage = LocalFileSystemStorageConfig(use_direct_io=False)
        self._saver = CheckpointManager(CheckpointManager.Config(storage_config=storage))

    def save(self) -> Wait:
        self._step += 1
        saving = self._saver.save(str(self._newest), self._live.dicts())

        def wait() -> None:
            saving.result()
            for path in [*self._newest.rglob("*"), self._newest]:
                descriptor = os.open(path, os.O_RDONLY)
                os.fsync(descriptor)
                os.close(descriptor)

        return wait

    def load(self) -> None:
        self._saver.load(self._newest, into=self._live.dicts())

    def close(self) -> None:
        self._saver.close()


def install_torch_checkpointing(cache: Path) -> bool:
    """Into a folder of its own, without its dependencies, so that it uses this torch."""
    target = cache / TORCH_CHECKPOINTING.replace("==", "-")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--retries=0", "--no-deps"]
    if not target.exists():
        subprocess.run([*pip, f"--target={target}", TORCH_CHECKPOINTING], timeout=120, check=False)
    sys.path.append(str(target))
    return (target / "torch_checkpointing").exists()
