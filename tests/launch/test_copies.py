"""Real launchers' parts, on loopback, copy real snapshots; and ranks restore from them."""

import contextlib
import socket
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import zmq

from paft.checkpoint.errors import DamagedError
from paft.checkpoint.memory import wire
from paft.checkpoint.memory.elsewhere import Elsewhere
from paft.checkpoint.memory.folder import SnapshotFolder
from paft.checkpoint.store.format import Name
from paft.fleet.messages import CopyOrders, Fetch, Keeping, Orders
from paft.launch import copies
from paft.launch.loop import Loop
from tests.checkpoint.jobs import FIRST, Notices, keep, make


class Host:
    """Its loop turns on a thread."""

    def __init__(self, folder, stack, size=1):
        self.memory, self._stack = folder / "memory", stack
        self.memory.mkdir(parents=True)
        self.own = SnapshotFolder(self.memory / f"rank-0-of-{size}")
        self.copied = SnapshotFolder(self.memory / "copies" / f"rank-0-of-{size}")
        self._loop, self._lock, self._ended = Loop(), threading.Lock(), threading.Event()
        machine = SimpleNamespace(memory=self.memory, address="127.0.0.1")
        self._copies = copies.Copies(machine, size, self._loop)
        self.address = self.order().address
        self._thread = threading.Thread(target=self._run)
        self._thread.start()
        stack.callback(self.close)

    def order(self, *, fetch=None, sources=(), launch="ours", **keeping):
        fetches = (Fetch(0, 0, keeping["target"], fetch.address),) if fetch else ()
        given = CopyOrders({0: Keeping(**keeping)}, fetches, {0: [s.address for s in sources]})
        with self._lock:
            self._copies.obey(Orders(1, launch=launch, copies=given))
            return self._copies.tend()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while True:
            with self._lock:
                if condition(stocks := self._copies.tend()):
                    return stocks
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def copy(self, source, step, anchor=None):
        self.order(fetch=source, target=name(step), anchor=anchor and name(anchor))
        return self.until(lambda s: s.troubles or any(name(step) in x.held for x in s.shards))

    def rank(self, url=None, **options):
        return self._stack.enter_context(contextlib.closing(make(url, self.memory, **options)))

    def restore(self, url=None, notices=None, **options):
        state, rank = state_of(0), self.rank(url, notices=notices)
        found = rank.restore(state, elsewhere=Elsewhere(self.memory, 0, 0), **options)
        assert state["w"].equal(state_of(found.step if found else 0)["w"])
        return found and (found.step, found.source)

    def close(self):
        if not self._ended.is_set():
            self._ended.set()
            self._thread.join()
            self._copies.close()
            self._loop.close()

    def _run(self):
        with zmq.Context() as context, context.socket(zmq.PAIR) as idle:
            while not self._ended.wait(0.002):
                with self._lock:
                    self._loop.turn(idle, 0)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("PAFT_SECRET", "for the tests alone")
    with contextlib.ExitStack() as stack:
        yield lambda count, **more: [Host(tmp_path / str(n), stack, **more) for n in range(count)]


def name(step):
    return Name.of(FIRST, step)


def state_of(step, numbers=1000):
    return {"w": torch.arange(numbers) * step}


def save(rank, *steps, durable=False):
    for step in steps:
        keep(rank, step, state_of(step), durable=durable)


def flip(folder):
    for index in folder.names():
        with (folder.path / str(index)).open("r+b") as file:
            file.write(b"\xff")


def test_a_state_of_several_blocks_is_restored_from_the_neighbour_of_a_lost_host(hosts):
    home, neighbour, spare = hosts(3)
    keep(home.rank(), 3, state := state_of(3, 4_300_001), durable=False)
    assert not neighbour.copy(home, 3).troubles
    home.close()
    spare.order(sources=[neighbour])
    fresh = state_of(0, 4_300_001)
    assert spare.rank().restore(fresh, elsewhere=Elsewhere(spare.memory, 0, 0)).step == 3
    assert fresh["w"].equal(state["w"])


def test_pinned_states_outlast_any_number_of_steps_in_four_buffers_and_two(hosts):
    home, neighbour = hosts(2, size=2)
    save(rank := home.rank(size=2), 1)
    for anchor, target in (1, 5), (5, 20), (20, 35):
        home.order(anchor=name(anchor), mark=name(target))
        save(rank, *range(max(home.own.names().values()).step + 1, target + 10))
        (stock,) = home.until(bool).shards
        assert (stock.held, stock.marked) == ((name(anchor), name(target)), name(target))
        assert stock.newest == name(target + 9)
        neighbour.copy(home, target, anchor)
    assert sorted(neighbour.copied.names().values()) == [name(20), name(35)]
    sizes = [len(list(each.path.glob("[0-9]"))) for each in (home.own, neighbour.copied)]
    assert sizes == [4, 2]
    neighbour.order()
    neighbour.until(lambda _: not neighbour.copied.path.exists())


def test_a_damaged_snapshot_is_refused_on_arrival(hosts):
    home, neighbour = hosts(2)
    save(home.rank(), 1)
    flip(home.own)
    (trouble,) = neighbour.copy(home, 1).troubles
    assert "checksum" in trouble.text and not neighbour.copied.names()


def test_a_sender_that_dies_midway_leaves_the_last_copy_whole(hosts, monkeypatch):
    home, neighbour, spare = hosts(3)
    save(rank := home.rank(), 1)
    neighbour.copy(home, 1)
    save(rank, 2)
    sendfile = wire.os.sendfile
    monkeypatch.setattr(copies, "COPY_TRIED_FOR", -1)
    with monkeypatch.context() as patch:
        patch.setattr(wire.os, "sendfile", lambda out, file, at, _: sendfile(out, file, at, 99) * 0)
        assert "closed the connection" in neighbour.copy(home, 2, anchor=1).troubles[0].text
        home.close()
    spare.order(sources=[neighbour])
    assert spare.restore() == (1, "memory")


def test_a_copy_serves_for_a_damaged_snapshot_and_storage_for_a_damaged_copy(hosts, tmp_path):
    home, neighbour, spare = hosts(3)
    save(rank := home.rank(url := tmp_path / "stored"), 1, durable=True)
    rank.flush(60)
    save(rank, 2)
    neighbour.copy(home, 2)
    flip(home.own)
    home.order(sources=[neighbour])
    assert home.restore(url) == (2, "memory")
    spare.order(sources=[neighbour])
    assert spare.restore(url, allows=lambda each: each.step < 2) == (1, "storage")
    flip(neighbour.copied)
    assert spare.restore(url, notices := Notices()) == (1, "storage")
    assert "does not match its checksum" in notices.until("damaged").text
    assert spare.restore(None, notices) is None
    assert "starting anew" in notices.until("damaged").text


def test_a_copy_under_the_name_of_another_step_is_not_restored(hosts):
    home, spare = hosts(2)
    save(home.rank(), 1)
    (header,) = home.own.path.glob("*+*")
    header.rename(header.with_name(f"0+{name(2)}"))
    spare.order(sources=[home])
    assert spare.restore() is None


@pytest.mark.parametrize("key", [("another", "ours"), ("for the tests alone", "another"), ("", "")])
def test_nothing_is_served_without_the_secret_and_the_launch(hosts, key):
    (home,) = hosts(1)
    save(home.rank(), 1)
    with wire.Download(home.address, wire.key_of(*key), 0, 0) as stranger, pytest.raises(OSError):
        stranger.names()
    with socket.create_connection(home.address) as junk, contextlib.suppress(ConnectionError):
        junk.sendall(b"\xff" * 100)
        assert len(junk.makefile("rb").read()) == 16  # the nonce, and no more
    peer = partial(wire.Download, home.address, wire.key_of("for the tests alone", "ours"), 0, 0)
    with peer() as download:
        assert download.names() == [name(1)]
    with peer() as download, pytest.raises(DamagedError, match="no longer there"):
        download.into(None, name(2), print)


def test_a_host_takes_no_copy_that_would_leave_its_own_ranks_short(hosts, monkeypatch):
    home, neighbour = hosts(2)
    save(home.rank(), 1)
    monkeypatch.setattr(copies.shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 8000))
    (trouble,) = neighbour.copy(home, 1).troubles
    assert trouble.full and "--shm-size" in trouble.text and not neighbour.copied.names()
