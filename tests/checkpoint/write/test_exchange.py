from types import SimpleNamespace

import pytest

from paft.checkpoint import CheckpointError, timing
from paft.checkpoint.store.format import Name
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write import exchange


def test_a_rank_waits_for_as_long_as_another_keeps_storing_its_share(disk, monkeypatch):
    """By a clock that each poll moves on by a second."""
    clock = [0]

    def sleep(_):
        clock[0] += 1
        if clock[0] < 50:
            storage.write(f"data/{name}/{clock[0]}", [])

    monkeypatch.setattr(exchange, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=sleep))
    monkeypatch.setattr(timing, "PEER_PATIENCE", 5)
    storage, name, progress = Storage(disk.url), Name(1, "run", 1), []
    peers = exchange.Exchange(storage, name, 0, 2, True, lambda: progress.append(1), lambda: None)
    with pytest.raises(CheckpointError, match="waited 6 s for rank 1"):
        peers.share([])
    assert len(progress) == 49
