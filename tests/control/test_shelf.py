import os

import numpy as np
import pytest

from paft.control import shelf
from paft.control.addresses import LOOPBACK
from paft.control.shelf import Shelf
from paft.control.stock import Stock
from paft.protocol.messages import Claim

CLAIM = Claim("task", 1, 0, 0)
DATA = np.frombuffer(os.urandom(1 << 20), np.uint8)


@pytest.fixture
def shelves(monkeypatch):
    monkeypatch.setenv("PAFT_SECRET", "shared")
    monkeypatch.setattr(shelf, "FETCH_AGAIN", 0.1)
    made = [Shelf() for _ in range(3)]
    for each in made:
        each.open(LOOPBACK)
    yield made
    for each in made:
        each.forget([CLAIM.task])
        each.close_if_empty()


def fetch(taker, parcel, source):
    while taker.fetch(CLAIM, [(parcel, source.address)], bool):
        pass
    return taker.get(CLAIM, parcel)


def test_a_keeper_takes_a_copy_by_itself_and_stands_in_for_the_maker(shelves):
    maker, keeper, taker = shelves
    parcel = maker.put(CLAIM, 5, DATA)
    while (life := maker.spread(CLAIM, 5, parcel, {7: keeper.address}, bool)) is None:
        pass
    assert (life, keeper.listing(CLAIM)) == (7, {5: parcel})
    assert not keeper.has_fetched()
    maker.forget([CLAIM.task])
    assert taker.fetch(CLAIM, [(parcel, maker.address)], bool) == maker.address
    assert np.array_equal(fetch(taker, parcel, keeper), DATA)


def test_a_maker_does_not_wait_for_ever_for_a_keeper_that_is_gone(shelves):
    maker, keeper, _ = shelves
    keepers = {7: keeper.address}
    keeper.close_if_empty()
    assert maker.spread(CLAIM, 0, maker.put(CLAIM, 0, DATA), keepers, lambda: True) is None


def test_a_result_that_is_damaged_is_an_error(shelves):
    maker, taker, _ = shelves
    parcel = maker.put(CLAIM, 0, data := DATA.copy())
    data[-1] ^= 1
    with pytest.raises(ConnectionError, match="failed its checksum"):
        fetch(taker, parcel, maker)


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    stock = Stock()
    view = stock.take(2 << 20)[5:][:7]
    address = view.ctypes.data - 5
    other = stock.take(2 << 20)
    assert other.ctypes.data != address
    del view
    stock.trim()
    assert stock.take(3 << 19).ctypes.data == address
