from types import SimpleNamespace

import numpy as np
import pytest

from paft.checkpoint import CheckpointError, timing
from paft.checkpoint.store.format import Name
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write import exchange
from scripts.benchmarks import storage_requests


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
    monkeypatch.setattr(timing, "PEER_SURVEY", 0.5)
    peers = exchange.Exchange(
        storage, None, name, 0, 2, 0, True, lambda: progress.append(1), lambda: None
    )
    with pytest.raises(CheckpointError, match="waited 6 s for rank 1"):
        peers.share([])
    assert len(progress) == 49


def test_each_chunk_is_written_by_one_of_its_holders_and_they_take_turns():
    held = [
        [(0, 7), (1, 7), (2, 7), (3, 7), (8, 1), (10, 5)],
        [],
        [(0, 7), (1, 7), (2, 7), (3, 7), (8, 2)],
        [(10, 5), (9, 1)],
    ]
    offers = [np.array([(key, text, 0) for key, text in own], "<u8").tobytes() for own in held]
    chosen = [np.unpackbits(np.frombuffer(b, "u1")) for b in exchange.take_turns(offers).chosen]
    assert [[key for (key, _), bit in zip(*pair) if bit] for pair in zip(held, chosen)] == [  # noqa: B905
        [0, 2, 8, 10],
        [],
        [1, 3, 8],
        [9],
    ]
    assert exchange.take_turns([b"", b""]).chosen == [b"", b""]


def test_what_a_rank_reads_does_not_grow_with_the_ranks():
    few, many = (storage_requests.count(ranks) for ranks in (2, 8))
    assert many["read"] <= 3 * 8 and many["write"] <= 4 * few["write"]
