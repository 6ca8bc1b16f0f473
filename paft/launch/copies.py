"""A host's part in keeping copies of snapshots: it pins and serves its own, and fetches others'.

`fleet/copies.py` decides. The bytes move on threads, so the launcher's loop never waits for them.
"""

import ctypes
import os
import shutil
import socket
import threading
from contextlib import suppress
from functools import partial

from paft.checkpoint.internal import DamagedError, Holders, Name, folder, limits, wire
from paft.control import addresses, sockets
from paft.fleet.messages import (
    CopyOrders,
    Fetch,
    Keeping,
    Orders,
    StateName,
    Stock,
    Stocks,
    Trouble,
)
from paft.launch.host.machine import Machine
from paft.launch.loop import Loop
from paft.system import threads
from paft.timing import COPY_PAUSES, COPY_TRIED_FOR

_OWN_BUFFERS, _COPIES = 4, 2  # of each rank's state, that a host needs room for
_MOST_SERVED = 256  # connections at once
_IN_MOVED_TO, _IN_ONESHOT = 0x80, 0x80000000
_LIBC = ctypes.CDLL(None)

Shard = tuple[int, int]  # a job and a rank


class _NoRoomError(Exception):
    pass


class _Transfer:
    """One try to fetch a copy."""

    def __init__(self, fetch: Fetch, key: bytes, since: float) -> None:
        self.fetch, self.since = fetch, since  # when the first try began to fail
        self.download = wire.Download(fetch.source, key, fetch.job, fetch.rank)
        self.thread: threading.Thread | None = None
        self.trouble: Trouble | None = None
        self.done, self.lasting, self.retry_at = False, False, 0.0


class Copies:
    def __init__(self, machine: Machine, replica_size: int, loop: Loop) -> None:
        self._machine, self._size, self._loop = machine, replica_size, loop
        self._root = machine.memory / "copies"
        ip = machine.address
        self._listener = socket.create_server((ip, 0), family=addresses.family(ip), backlog=1024)
        self._listener.setblocking(False)
        self._address = ip, self._listener.getsockname()[1]
        self._serving = threading.Semaphore(_MOST_SERVED)
        self._orders, self._launch, self._key = CopyOrders(), "", b""
        self._transfers: dict[Shard, _Transfer] = {}
        self._troubles: dict[Shard, Trouble] = {}
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # Without this, a new snapshot is found at the next heartbeat.
        self._changes = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        loop.watch(self._listener.fileno(), self._accept)
        for descriptor in (each for each in (self._bell, self._changes) if each >= 0):
            loop.watch(descriptor, partial(self._wake, descriptor))

    def obey(self, orders: Orders) -> None:
        given = orders.copies or self._orders  # A new coordinator first hears every host.
        if (given, orders.launch) != (self._orders, self._launch):
            self._orders, self._launch = given, orders.launch
            self._key = wire.key_of(sockets.secret(), orders.launch)
            self._loop.report_due = True
            self._tell_workers()

    def tend(self) -> Stocks:
        """Carry out the orders, and say what is here."""
        memory, shards = self._machine.memory, dict[Shard, Stock]()
        self._tell_workers()  # again, if /dev/shm was full or has been emptied
        for shard, own in folder.find_folders(memory).items():
            shards[shard] = self._pin(shard, own)
        self._collect()  # before the listing, or a copy that has just come would be fetched again
        for shard, copies in folder.find_folders(self._root).items():
            if held := self._prune(shard, copies):
                stock = shards.get(shard, Stock(*shard))
                held = tuple(sorted({*stock.held, *held}))
                shards[shard] = Stock(*shard, held, stock.newest, stock.marked, stock.emptied)
        self._fetch(shards)
        found = tuple(shards[shard] for shard in sorted(shards))
        return Stocks(self._address, found, self._orders.keeping, tuple(self._troubles.values()))

    def close(self) -> None:
        """No thread may make a folder after the launcher has removed them."""
        self._listener.close()
        for transfer in self._transfers.values():
            transfer.download.cancel()
        for transfer in self._transfers.values():
            if transfer.thread:
                transfer.thread.join()
        for descriptor in (each for each in (self._bell, self._changes) if each >= 0):
            os.close(descriptor)

    def _tell_workers(self) -> None:
        memory, holders = self._machine.memory, Holders(self._key, self._orders.sources)
        with suppress(OSError):
            if Holders.read(memory) != holders:
                holders.write(memory)

    def _kept(self, job: int) -> list[Name]:
        keeping = self._orders.keeping.get(job, Keeping())
        return [Name(*name) for name in (keeping.anchor, keeping.target) if name]

    def _pin(self, shard: Shard, own: folder.SnapshotFolder) -> Stock:
        keeping = self._orders.keeping.get(shard[0], Keeping())
        mark = Name(*keeping.mark) if keeping.mark else None
        with suppress(OSError):  # Then they are not reported as held.
            own.pin(self._kept(shard[0]), mark)
        if mark and not folder.oldest_from(mark, own.names().values()):
            _LIBC.inotify_add_watch(self._changes, bytes(own.path), _IN_MOVED_TO | _IN_ONESHOT)
        names, held = own.names().values(), sorted(own.pinned())
        marked = mark and folder.oldest_from(mark, held)
        return Stock(*shard, tuple(held), max(names, default=None), marked, emptied=not names)

    def _prune(self, shard: Shard, copies: folder.SnapshotFolder) -> tuple[StateName, ...]:
        """Drop the copies that are not wanted, but not their buffers, and list the rest."""
        kept, names = self._kept(shard[0]), copies.names()
        for index in (index for index, name in names.items() if name not in kept):
            with suppress(OSError):
                copies.withdraw(index)
        held = tuple(name for name in names.values() if name in kept)
        if not held and shard not in self._transfers:
            shutil.rmtree(copies.path, ignore_errors=True)
        return held

    def _collect(self) -> None:
        now = self._loop.now
        for shard, transfer in list(self._transfers.items()):
            ordered = transfer.fetch in self._orders.fetches
            if not transfer.done:
                if not ordered:
                    transfer.download.cancel()
            elif not (ordered and transfer.trouble):
                del self._transfers[shard]
                self._troubles.pop(shard, None)
            elif not transfer.retry_at:
                transfer.retry_at, transfer.since = now + COPY_PAUSES[0], min(transfer.since, now)
                # A lost host is no trouble to tell of: the supervisor finds it sooner.
                if transfer.lasting or now - transfer.since > COPY_TRIED_FOR:
                    self._troubles[shard] = transfer.trouble

    def _fetch(self, shards: dict[Shard, Stock]) -> None:
        """One at a time for each rank, so that none takes more than one buffer in flight."""
        for fetch in self._orders.fetches:
            last = self._transfers.get(shard := (fetch.job, fetch.rank))
            waits = last and not 0 < last.retry_at <= self._loop.now
            if waits or (shard in shards and fetch.name in shards[shard].held):
                continue
            ranks = {each.rank for each in self._orders.fetches}
            counts = len(self._orders.sources) * _OWN_BUFFERS + len(ranks) * _COPIES
            with suppress(OSError, threads.ThreadError):  # It is tried again at the next heartbeat.
                again = last and last.fetch == fetch
                transfer = _Transfer(
                    fetch, self._key, last.since if last and again else float("inf")
                )
                transfer.thread = threads.start("paft-fetch", partial(self._run, transfer, counts))
                self._transfers[shard] = transfer

    def _run(self, transfer: _Transfer, buffers: int) -> None:
        fetch, name = transfer.fetch, Name(*transfer.fetch.name)
        whose = f"the snapshot of rank {fetch.rank}"
        _be_polite()
        try:
            copies = self._folders(fetch.job, fetch.rank)[1]
            with transfer.download as download, copies.empty_buffer() as (index, file):
                header = download.into(file, name, partial(self._require_room, buffers))
                copies.publish(index, name, header)
        except _NoRoomError as error:
            text, transfer.lasting = f"has no room for a copy of {whose}: {error}", True
            transfer.trouble = Trouble(name, text, full=True)
        except (OSError, DamagedError, MemoryError) as error:
            transfer.trouble = Trouble(
                name, f"cannot fetch {whose} from {fetch.source[0]}: {error}"
            )
            transfer.lasting = isinstance(error, DamagedError)
        transfer.done = True
        os.eventfd_write(self._bell, 1)

    def _require_room(self, buffers: int, nbytes: int) -> None:
        """Copies must not take what this host's own ranks are yet to need for their snapshots."""
        memory = self._machine.memory
        taken = 0
        for path in memory.rglob("[0-9]*"):
            with suppress(OSError):
                taken += path.stat().st_size
        needed, room = max(buffers * nbytes - taken, nbytes), limits.free()
        free, where, remedy = min(
            (shutil.disk_usage(memory).free, "/dev/shm", "enlarge it (docker run --shm-size)"),
            (room.nbytes, room.whose, "free some memory"),
        )
        if needed > free:
            raise _NoRoomError(
                f"snapshots need {-(-needed >> 20):,} MiB more, and {where} has "
                f"{max(free, 0) >> 20:,} MiB free; {remedy}"
            )

    def _folders(self, job: int, rank: int) -> list[folder.SnapshotFolder]:
        """Of the rank's own snapshots here, and of copies."""
        jobs = (folder.job_folder(root, job) for root in (self._machine.memory, self._root))
        return [folder.SnapshotFolder(folder.rank_folder(each, rank, self._size)) for each in jobs]

    def _accept(self) -> None:
        with suppress(OSError):
            connection, _ = self._listener.accept()
            if self._key and self._serving.acquire(blocking=False):
                with suppress(threads.ThreadError):
                    threads.start("paft-serve", partial(self._serve, connection))
                    return
                self._serving.release()
            connection.close()

    def _serve(self, connection: socket.socket) -> None:
        _be_polite()
        with suppress(MemoryError):
            wire.serve(connection, self._key, self._folders)
        self._serving.release()

    def _wake(self, descriptor: int) -> None:
        with suppress(BlockingIOError):
            os.read(descriptor, 1 << 16)
            self._loop.report_due = True


def _be_polite() -> None:
    """This thread would otherwise take the core from a training thread whenever bytes come."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
