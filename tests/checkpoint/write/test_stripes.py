import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from paft.checkpoint import timing
from paft.checkpoint.store import catalog
from paft.checkpoint.store.format import Name, digest
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write import stripes
from paft.checkpoint.write.files import DataFiles, Source

PAIR = stripes.Pair(0, 1, 2)


def sources(step):
    raws = [np.arange(key + step, key + step + 500, dtype="<u4").view("u1") for key in range(8)]
    return [Source(key, digest(raw), raw, 4) for key, raw in enumerate(raws)]


class Two:
    """A publisher, whose helper works while it waits."""

    def __init__(self, storage, pool):
        self.storage, self.after_a_file = storage, lambda: None
        self.own = DataFiles(storage, pool, lambda: None, compress=True)
        self.helper = DataFiles(storage, pool, lambda: self.after_a_file(), compress=True)

    def write(self, step, bases):
        def absent(files):
            return catalog.absent(self.storage, files.items())

        def wait():
            stripes.answer(self.helper, PAIR, name, sources(step))

        name = Name(1, "run", step)
        self.own.expect(sources(step))
        return stripes.Publisher(self.own, name, [PAIR], bases, absent, wait).write([sources(step)])


@pytest.fixture
def two(url, no_pauses):
    with ThreadPoolExecutor(1) as pool:
        two = Two(Storage(url), pool)
        with contextlib.closing(two.own), contextlib.closing(two.helper):
            yield two


def test_a_record_from_an_earlier_try_counts_only_with_its_bases_and_its_files(two, monkeypatch):
    monkeypatch.setattr(timing, "HELPER_PATIENCE", (600, 600))
    bases = two.write(1, {}).chunks
    first = two.write(2, bases)
    assert all(chunk.base for chunk in first.chunks.values())
    (shared,) = first.files.keys() & two.write(2, bases).files.keys()
    assert not any(chunk.base for chunk in two.write(2, {}).chunks.values())
    two.storage.remove(catalog.data_path(shared, first.files[shared]))
    again = two.write(2, bases)
    assert shared not in again.files and again.chunks.keys() == bases.keys()


def test_a_helper_whose_order_is_withdrawn_leaves_nothing_behind(two, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda _: None)
    monkeypatch.setattr(stripes, "time", clock)
    two.after_a_file = lambda: two.storage.remove(PAIR.order(name))
    name = Name(1, "run", 1)
    written = two.write(1, {})
    assert len(written.chunks) == 8 and not two.storage.list(catalog.FROM_FIRST)
    assert two.storage.list(f"data/{name}").keys() == written.files.keys()


@pytest.mark.parametrize("stride", [1, 2, 4, 8, 64])
def test_stripes_are_even_whichever_turn_a_rank_has(stride):
    counts = np.bincount([stripes.stripe_of(2**62 + stride * at, 4) for at in range(200)])
    assert counts.max() <= 55
