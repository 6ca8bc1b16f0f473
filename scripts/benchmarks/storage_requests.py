"""Counts the requests that one save makes of an object store, at 8 ranks and at 64.

Each rank is the writer's own code on a thread, with a shard of one tensor and a copy of another.
The store is in memory, and answers after 20 ms. The save is a delta, with the pruning after it.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec
import numpy as np

from paft.checkpoint.state.layout import Shard, StateLayout, TensorInfo
from paft.checkpoint.store import catalog, chunks
from paft.checkpoint.store.format import Branch
from paft.checkpoint.store.retention import Retention
from paft.checkpoint.store.storage import Storage
from paft.checkpoint.write.saver import Save, Saver, WriterSettings
from scripts.benchmarks.figures import row

RANKS = 8, 64
LATENCY = 0.02
NUMBERS = 4096  # in each tensor of a rank
LINEAR = 1.5  # how many more requests a rank may make among eight times as many


class CountingStore(fsspec.AbstractFileSystem):  # type: ignore[misc]
    protocol = "counting", "s3"  # The second marks it as an object store.
    cachable = False

    def __init__(self, latency: float) -> None:
        super().__init__()
        self.requests: Counter[str] = Counter()
        self._files: dict[str, bytes] = {}
        self._latency, self._lock = latency, threading.Lock()

    @contextlib.contextmanager
    def _request(self, kind: str) -> Iterator[None]:
        time.sleep(self._latency)
        with self._lock:
            self.requests[kind] += 1
            try:
                yield
            except KeyError as error:
                raise FileNotFoundError(error) from None

    def ls(self, path: str, **options: Any) -> list[dict[str, Any]]:
        stem = f"{path.rstrip('/')}/"
        with self._request("list"):
            held = (item for item in self._files.items() if item[0].startswith(stem))
            sizes = {name[len(stem) :].partition("/")[0]: len(data) for name, data in held}
        return [{"name": stem + name, "size": size} for name, size in sizes.items()]

    def size(self, path: str) -> int:
        with self._request("read"):
            return len(self._files[path])

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        with self._request("read"):
            return self._files[path][start:end]

    def pipe_file(self, path: str, value: bytes, **options: Any) -> None:
        with self._request("write"):
            self._files[path] = value

    def rm_file(self, path: str) -> None:
        with self._request("remove"):
            del self._files[path]


def count(ranks: int, latency: float = 0.0) -> Counter[str]:
    fsspec.register_implementation("counting", CountingStore)
    storage, rule = Storage("counting://run", {"latency": latency}), Retention(1)
    split, whole = (TensorInfo(n, "float32", (k * NUMBERS,)) for n, k in (("a", ranks), ("b", 1)))
    settings = (WriterSettings(rank, ranks, True, rule) for rank in range(ranks))
    savers = [Saver(storage, each, lambda: None) for each in settings]

    def save(rank: int, step: int) -> None:
        shards = [Shard(split, (rank * NUMBERS,), (NUMBERS,)), Shard(whole, (0,), (NUMBERS,))]
        layout = StateLayout({name: {"tensor": name} for name in "ab"}, shards)
        numbers = [np.random.default_rng(seed).random(NUMBERS, np.float32) for seed in (rank, 0)]
        state = np.concatenate(numbers) + np.float32(1e-5 * step)
        savers[rank].save(Save(Branch("run", 1, None, 0), step, {}, layout), state.view(np.uint8))
        savers[rank].prune(rule)

    with ThreadPoolExecutor(ranks) as pool:
        for step in range(3):
            storage.filesystem.requests.clear()
            list(pool.map(save, range(ranks), [step] * ranks))
    for saver in savers:
        saver.close()
    requests = Counter[str](storage.filesystem.requests)
    chunks.verify(storage, catalog.find(storage, 2))
    return requests


def requests(rounds: int) -> None:
    print("Requests to an object store for one save")
    each = []
    for ranks in RANKS:
        counts = [count(ranks, LATENCY) for _ in range(rounds)]
        row(f"{ranks} ranks", [one.total() for one in counts])
        for kind in "read", "write", "list", "remove":
            row(f"  {kind}", [one[kind] for one in counts])
        each.append([one.total() / ranks for one in counts])
    growth = [many / few for few, many in zip(*each, strict=True)]
    row(f"for each rank, at {RANKS[1]} / at {RANKS[0]}", growth, LINEAR)
