"""Each shard of a stream has its own copy of a dataset, and none of the dataset's tables."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from paft.training.data.copying import LARGE_BYTES, LONG, copy_of

COUNT = 16 * LARGE_BYTES // 4

IN_FILES = {
    "memmap": lambda path: np.memmap(path, "f", "r"),
    "writable memmap": lambda path: np.memmap(path, "f"),
    "its plain view": lambda path: np.asarray(np.memmap(path, "f"))[2:],
    "tensor": lambda path: torch.from_file(str(path), size=COUNT),
}
IN_MEMORY = {
    "array": lambda: np.arange(COUNT, dtype="f"),
    "columns": lambda: np.arange(COUNT, dtype="f").reshape(4, -1).T,
    "every other": lambda: np.arange(2 * COUNT, dtype="f")[::2],
    "tensor": lambda: torch.arange(float(COUNT)),
    "shared memory": lambda: torch.arange(float(COUNT)).share_memory_(),
    "part of a tensor": lambda: torch.arange(float(COUNT)).view(4, -1)[1:, ::2],
}


@pytest.mark.parametrize("make", IN_FILES.values(), ids=IN_FILES)
def test_a_mapped_file_is_shared(tmp_path, make):
    np.ones(COUNT, "f").tofile(tmp_path / "tokens")
    dataset = SimpleNamespace(tables=[make(tmp_path / "tokens")])
    made = copy_of(dataset)
    assert made.tables is not dataset.tables and made.tables[0] is dataset.tables[0]


@pytest.mark.parametrize("make", IN_MEMORY.values(), ids=IN_MEMORY)
def test_copies_share_a_tables_memory_but_not_their_writes(make):
    dataset, process = SimpleNamespace(table=make()), psutil.Process()
    before, files = process.memory_full_info().pss, process.num_fds()
    copies = [copy_of(copy_of(dataset)) for _ in range(12)]
    assert all(each.table.max() == dataset.table.max() for each in copies)
    assert process.memory_full_info().pss - before < 5 * 4 * COUNT
    copies[0].table[1] = -1
    assert (copies[0].table[1] == -1).all()
    assert (copies[1].table == make()).all() and (dataset.table == make()).all()
    del copies
    assert process.num_fds() == files


@pytest.mark.parametrize("count", [8, COUNT])
@pytest.mark.parametrize("library", [np, torch])
def test_views_of_one_table_stay_so(library, count):
    whole = library.zeros((count // 2, 2))
    made = copy_of([whole, whole[1:, -1]])
    made[0][1] = 1
    assert (made[1][0], whole[1, 1]) == (1, 0)


def test_a_file_that_is_mapped_to_be_shuffled_is_copied(tmp_path):
    np.ones(COUNT, "f").tofile(tmp_path / "tokens")
    table = np.memmap(tmp_path / "tokens", "f", "c")
    copy_of(table)[:] = 2
    assert (copy_of(table) == 1).all()


@pytest.mark.parametrize("last", [None, SimpleNamespace(ids=[1])])
def test_a_long_list_of_samples_is_copied_to_any_depth(last):
    rows = [{"ids": [at, 0], "pair": ("a", [at])} for at in range(LONG)] + [last]
    made = copy_of(rows)
    assert made == rows and (last is None or made[-1] is not last)
    made[0]["ids"].append(1)
    made[0]["pair"][1].clear()
    assert rows[0] == {"ids": [0, 0], "pair": ("a", [0])}
