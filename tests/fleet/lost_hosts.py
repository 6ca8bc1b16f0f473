"""One sharded replica through lost hosts, kills and new coordinators, by a seeded schedule.

The supervisor is real, and so is a rank's choice of the buffer to overwrite. Messages are late or
lost, and a copy takes anything from a fraction of a step to dozens of steps.

    python -m tests.fleet.lost_hosts FIRST [LAST]
"""

import sys
from random import Random

from msgspec.structs import replace

from paft import events
from paft.checkpoint.memory.folder import SnapshotFolder, oldest_from
from paft.checkpoint.memory.snapshots import SnapshotStore
from paft.checkpoint.store.format import Branch, Name
from paft.checkpoint.store.retention import NO_HOLDS
from paft.fleet.messages import CopyOrders, Keeping, Stock, Stocks, Trouble
from paft.fleet.supervisor import Supervisor
from paft.protocol import signals
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.settings import JobSettings
from paft.timing import LAST_SILENCE
from tests.fleet.cluster import Cluster, Host

TICK = 0.05
JOB = ProtocolRecord(settings=JobSettings(10**6, 1, checkpoint_every=1000))


class Files(SnapshotFolder):
    def __init__(self):
        self.snapshots, self.pins = {}, []

    def _files(self):
        return [*(f"{index}+{name}" for index, name in self.snapshots.items()), *self.pins]


class Machine(Host):
    """A launcher and its memory."""

    def __init__(self, world, number, boot=0):
        super().__init__(number, boot)
        self.world, self.address = world, (f"192.0.2.{number}", boot)
        self.told, self.stores = CopyOrders(), {}
        self.copies, self.fetching = set(), {}  # (rank, name); by rank: the fetch, and its end
        self.refuses = ""

    def store(self, rank):
        if rank not in self.stores:
            self.stores[rank] = SnapshotStore(None, kept=2)
            self.stores[rank].files = Files()
        return self.stores[rank]

    def has(self, rank):
        own = self.stores[rank].names().values() if rank in self.stores else ()
        return {*own, *(name for each, name in self.copies if each == rank)}

    def report(self, settings):
        self.told = self.orders.copies or self.told
        keeping = self.told.keeping.get(0, Keeping())
        kept = [Name(*name) for name in (keeping.anchor, keeping.target) if name]
        mark, shards = keeping.mark and Name(*keeping.mark), []
        self.copies = {copy for copy in self.copies if copy[1] in kept}
        self._fetch()
        for rank in sorted({*self.stores, *(rank for rank, _ in self.copies)}):
            held, newest, marked = {n for each, n in self.copies if each == rank}, None, None
            if store := self.stores.get(rank):
                store.files.pins = [f"pin={name}" for name in kept] + [f"mark={mark}"] * bool(mark)
                held |= (pinned := store.files.pinned())
                newest = max(store.names().values(), default=None)
                marked = mark and oldest_from(mark, pinned)
            shards.append(Stock(0, rank, tuple(sorted(held)), newest, marked))
        refused = self.told.fetches if self.refuses else ()
        troubles = tuple(Trouble(each.name, self.refuses, full=True) for each in refused)
        stocks = Stocks(self.address, tuple(shards), self.told.keeping, troubles)
        return replace(super().report(settings), stocks=stocks)

    def _fetch(self):
        world = self.world
        self.fetching = {r: x for r, x in self.fetching.items() if x[0] in self.told.fetches}
        for rank, (fetch, end) in list(self.fetching.items()):
            if world.time >= end:
                del self.fetching[rank]
                sources = (host for host in world.alive if host.address == fetch.source)
                if any(fetch.name in host.has(rank) for host in sources):
                    self.copies.add((rank, Name(*fetch.name)))
                    world.sent += 1
        for fetch in () if self.refuses else self.told.fetches:
            if (fetch.rank, fetch.name) not in self.copies:
                end = world.time + world.dice.uniform(0, world.copy_seconds)
                self.fetching.setdefault(fetch.rank, (fetch, end))


class World(Cluster):
    def __init__(self, seed=0, *, step=None, copy=None, drops=None, **flags):
        self.dice = dice = Random(seed)
        self.step_seconds = step or dice.choice([0.02, 0.1, 0.5])
        self.copy_seconds = copy or dice.choice([0.01, 0.3, 1.5])
        self.drops = dice.choice([0, 0.3]) if drops is None else drops
        each, hosts = dice.choice([1, 2]), dice.choice([2, 3, 4])
        flags = flags or {"replica_size": each * hosts, "spares": each, "hosts": hosts + 1}
        self.time, self.sent, self.boots = 0.0, 0, 0
        self.life_at_work, self.branch, self.step, self.next_step = None, None, 0, 0.0
        self.restores, self.is_held, self.safe, self.silent = [], False, None, {}
        super().__init__(**flags)

    @property
    def alive(self):
        return [host for host in self.hosts.values() if not host.mute]

    @property
    def ranks(self):
        return range(self.settings.layout.replica_size)

    def whole(self, without=None):
        """The newest state that every rank could restore."""
        hosts = [host for host in self.alive if host is not without]
        found = [set().union(*(host.has(rank) for host in hosts)) for rank in self.ranks]
        return max(set.intersection(*found), default=None)

    def protected(self):
        """The state that the worst loss of a host would leave."""
        left = [self.whole(without=host) for host in self.alive]
        return min(left) if all(left) else None

    def wait(self, seconds=0.2):
        if not self.time:
            self.hosts = {number: Machine(self, number) for number in self.hosts}
        for _ in range(round(seconds / TICK)):
            self.time, self.now = self.time + TICK, self.now + TICK
            for host in self.alive:
                if self.time < 0.2 or self.dice.random() >= self.drops:
                    report = host.report(self.settings)
                    self.apply(self.supervisor.receive(host.sender, report, self.now))
            self.supervisor.follow(JOB)
            self.apply(self.supervisor.tick(self.now))
            self._work()
            self._check()

    def until(self, condition, what):
        for _ in range(1200):
            if condition():
                return
            self.wait(TICK)
        raise AssertionError(f"waited a minute for {what}")

    def apply(self, effects):
        lost = self.time > 0.2 and self.drops
        sent = (e for e in effects if not (lost and hasattr(e, "to") and self.dice.random() < lost))
        for each in (each for each in effects if isinstance(each, signals.Silent)):
            self.silent.setdefault(each.life, (each.cause, self.time))
        super().apply(list(sent))

    def lose(self, host):
        host.mute, self.safe = True, None
        if host.sender == self.holder:
            self.elect()

    def replace(self, number):
        self.boots += 1
        self.hosts[number] = Machine(self, number, self.boots)

    holder = Host(0).sender

    def elect(self):
        self.epoch, self.now, self.holder = self.epoch + 1, 0.0, self.dice.choice(self.alive).sender
        self.supervisor = Supervisor(self.epoch, self.stored, 0.0, self.holder)

    def homes(self):
        """Of the newest life's ranks, once all of them run."""
        parts = [(host, part) for host, part in self.assignments() if part.replica == 0]
        life = max((part.life for _, part in parts), default=None)
        homes = {r.rank: host for host, part in parts if part.life == life for r in part.ranks}
        dead = any(exited.life == life for host in self.alive for exited in host.exited)
        return (life, homes) if len(homes) == len(self.ranks) and not dead else (None, {})

    def _work(self):
        for life, (cause, since) in list(self.silent.items()):
            if self.time - since > LAST_SILENCE:  # as the protocol would
                del self.silent[life]
                self.apply(self.supervisor.observe(signals.Dismissed(life, cause), self.now))
        life, homes = self.homes()
        if life and life != self.life_at_work:
            self._restore(life, homes)
        while life and not self.is_held and self.next_step <= self.time:
            self._take_step(life, homes)
        self.next_step = max(self.next_step, self.time)

    def _restore(self, life, homes):
        def reachable(rank):
            listed = homes[rank].orders.copies.sources.get(rank, ())
            hosts = (host for host in self.alive if host.address in listed or host is homes[rank])
            return set().union(*(host.has(rank) for host in hosts))

        name = max(set.intersection(*map(reachable, self.ranks)), default=None)
        assert name == self.whole(), "a restore was not told where a shard is"
        step, source = (name.step, "memory") if name else (0, "storage")
        self.restores.append((source, self.step - step))
        self.life_at_work, self.step, self.first = life, step, step
        self.branch = Branch(f"life{life}", len(self.restores), None, step)
        began = events.Began(step, self.branch.name, source, [0], len(self.restores) > 1)
        self.apply(self.supervisor.publish(began, self.now))

    def _take_step(self, life, homes):
        """The state that a step begins from is published as it ends."""
        for rank, host in homes.items() if self.step > self.first else ():
            spared = (store := host.store(rank))._spared(self.branch, NO_HOLDS)
            index = min(set(range(5)) - spared)
            assert index < 4, "a rank needs a fifth buffer"
            store.files.snapshots[index] = Name.of(self.branch, self.step)
        self.step, self.next_step = self.step + 1, self.next_step + self.step_seconds
        committed = events.Committed(self.step, 1, 1, self.step_seconds)
        self.apply(self.supervisor.publish(committed, self.now))
        if self.step == self.first + 1:
            self.apply(self.supervisor.observe(signals.Contributed(life), self.now))

    def _check(self):
        """Once the anchor is on two hosts, only the loss of a host may leave the job without."""
        for host in self.alive:
            for rank in self.ranks:
                copies = sum(each == rank for each, _ in host.copies) + (rank in host.fetching)
                assert copies <= 2, "a host has three copies of a shard"
        protected = self.protected()
        assert not self.safe or (protected and protected >= self.safe), "a loss would cost more"
        anchors = {host.told.keeping.get(0, Keeping()).anchor for host in self.alive}
        if protected and len(anchors) == 1 and (anchor := anchors.pop()):
            held = [[h for h in self.alive if anchor in h.has(rank)] for rank in self.ranks]
            self.safe = Name(*anchor) if all(len(each) > 1 for each in held) else self.safe


def run(seed):
    world = World(seed)
    dice, quick = world.dice, world.step_seconds > 10 * world.copy_seconds + 0.3 and not world.drops
    for _ in range(5):
        # A replica that is held takes no step, so only copies that are made anew protect it.
        world.until(lambda: world.safe and world.homes()[0], "every shard to be on two hosts")
        world.wait(dice.choice([0, 0.5, 2]) * dice.random())
        world.is_held, count = dice.random() < 0.4, len(world.restores)
        fault = dice.choice(["host", "host", "host", "kill", "coordinator"])
        if fault == "coordinator":
            world.elect()
            continue
        if fault == "kill":
            world.exit(0, rank=dice.choice(world.ranks), wait=0)
        else:
            world.lose(victim := dice.choice(list(world.homes()[1].values())))
        struck = world.time
        world.until(lambda: len(world.restores) > count, "the replica to restart")  # noqa: B023
        assert world.time - struck < 10 or not quick, "the replica waited for a lost host"
        source, lost = world.restores[-1]
        assert source == "memory", "a loss went back to storage"
        assert lost <= 2 or not quick, f"a loss cost {lost} steps on a quick link"
        if fault == "host":
            world.replace(victim.number)
    world.is_held, step = False, world.step
    world.until(lambda: world.safe and world.safe.step > step, "a newer state to be protected")


def check(seeds):
    for seed in seeds:
        try:
            run(seed)
        except Exception as error:
            error.add_note(f"python -m tests.fleet.lost_hosts {seed}")
            raise


if __name__ == "__main__":
    check(range(int(sys.argv[1]), int(sys.argv[-1]) + 1))
