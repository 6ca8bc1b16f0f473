import pytest

from paft.collectives import buckets, stripes, transfer


@pytest.fixture(autouse=True)
def small_messages(monkeypatch):
    """Tiny models then have several buckets, slices and pieces."""
    monkeypatch.setattr(buckets, "MIN_BYTES", 1)
    monkeypatch.setitem(stripes.STRIPE_BYTES, "cpu", 400)
    monkeypatch.setitem(transfer.PIECE_BYTES, "cpu", 4096)
