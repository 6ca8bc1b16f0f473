import contextlib
import errno
import os
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from paft import checkpoint
from paft.checkpoint.store.format import digest
from paft.checkpoint.write import bases
from tests.checkpoint.disks import summary
from tests.checkpoint.states import assert_same
from tests.checkpoint.write.test_deltas import weights

RAW = np.arange(1000, dtype=np.uint8)


@pytest.fixture
def copies():
    with contextlib.closing(bases.BaseCopies()) as copies:
        yield copies


def place(copies):
    return Path(f"/proc/self/fd/{copies._file.fileno()}")


@pytest.mark.parametrize("folder", ["a disk", "a full disk", "/dev/shm", "/nowhere"])
def test_copies_are_on_a_disk_if_that_has_room_and_else_in_memory(copies, monkeypatch, folder):
    disk = str(Path(__file__).parent)
    monkeypatch.setenv("TMPDIR", disk if "disk" in folder else folder)
    monkeypatch.setattr(bases, "MOST_OF_DISK", 0 if "full" in folder else 1)
    copies.make_room({1: len(RAW)})
    copies.put(1, RAW)
    assert bytes(copies.get(1, len(RAW), digest(RAW))) == bytes(RAW)
    assert str(place(copies).readlink()).startswith(disk if folder == "a disk" else "/memfd:")
    assert not place(copies).stat().st_nlink


def test_the_writer_holds_no_copy_of_the_state_in_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(Path(__file__).parent))
    state = {"w": torch.ones(32 << 20)}
    with checkpoint.Checkpointer(tmp_path) as saver:
        for step in 1, 2:
            state["w"] += 1
            saver.save(step, state).result()
        children = psutil.Process().children()
        (writer,) = (child for child in children if "paft.checkpoint.service" in child.cmdline())
        memory = writer.memory_info()
        held = [str(path.readlink()) for path in Path(f"/proc/{writer.pid}/fd").iterdir()]
    assert memory.rss - memory.shared < state["w"].nbytes / 2 and summary(tmp_path).needs == [1]
    assert not any("paft-bases" in path for path in held)


def test_chunks_that_come_and_go_take_bounded_room(copies):
    for key in range(1, 50):
        copies.make_room({0: len(RAW), key: len(RAW)})
        copies.put(key, RAW)
        assert copies.get(key, len(RAW), digest(RAW)) is not None
        assert place(copies).stat().st_size <= 4 * len(RAW)


@pytest.mark.parametrize("fault", ["torn", "unreadable", "unwritable"])
def test_a_chunk_whose_copy_is_lost_is_stored_in_full(url, monkeypatch, fault):
    def tear(descriptor, data, offset, real=os.pwrite):
        return real(descriptor, data[:-1], offset)

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    call = "preadv" if fault == "unreadable" else "pwrite"
    monkeypatch.setattr(os, call, tear if fault == "torn" else fail)
    state = {"w": weights(0, 10_000)}
    with checkpoint.Checkpointer(url) as saver:
        for step in 1, 2:
            state["w"] += 1e-5
            saver.save(step, state)
    assert summary(url).needs == []
    assert_same(checkpoint.load(url), state)
