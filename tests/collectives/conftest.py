import pytest

from paft.collectives import transfer
from paft.collectives.reduce import buckets
from paft.collectives.sums import stripes


@pytest.fixture(autouse=True)
def small_messages(monkeypatch):
    """Tiny models then have several buckets, slices and pieces, and overlap their sums."""
    monkeypatch.setattr(buckets, "MIN_BYTES", 1)
    monkeypatch.setattr(buckets, "HOOKED_BYTES", 0)
    monkeypatch.setitem(stripes.STRIPE_BYTES, "cpu", 400)
    monkeypatch.setitem(transfer.PIECE_BYTES, "cpu", 4096)
