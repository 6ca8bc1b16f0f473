"""The real protocol classes under delay, loss, crashes, partitions and coordinator restarts.

Everything follows from the seed. To replay a failing one with its transcript, or to run many:

    python -m tests.protocol.simulation 1234
    python -m tests.protocol.simulation 0 100000
"""

import heapq
import itertools
import random
import sys
from collections import defaultdict, deque
from types import SimpleNamespace

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.coordinator.machine import Coordinator
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.coordinator.state import Send
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Found
from tests.protocol.ranks import Life

BEAT = 0.5
GIVE_UP = 600.0
# After these steps: their items, whether they are the leader's, and whether results are large.
TASKS = {1: [(5, False), (1, True, True)], 2: [(1, True), (3, False, True), (1, True)]}
MAPS = {1: [2], 2: [8, 1], 3: [5]}  # before the batches of these steps: their items


class World:
    """Stands for the network, storage and the supervisor, and checks the invariants."""

    restart_seconds = 0.0

    def __init__(self, seed, verbose=False):
        self.random, self.verbose = random.Random(seed), verbose
        pick = self.random.choice
        self.replicas, self.size = pick([1, 2, 2, 3, 3, 4]), pick([1, 1, 1, 2])
        self.settings = JobSettings(
            steps=pick([3, 4, 5]),
            microbatches=self.replicas + pick([0, 1, 3]),
            shrink=pick([False, False, True]),
            checkpoint_every=pick([0, 2]),
            snapshot_every=pick([1, 3]),
        )
        self.config = signals.Configure(self.replicas, self.replicas, pick([1, 1, self.replicas]))
        self.loss, self.group_failures = pick([0, 0.03, 0.15]), pick([0, 0, 0.03])
        self.endings = {  # after step 2, by replica and rank
            (replica, rank): how
            for replica in range(self.replicas)
            if self.chance(0.1) and (how := pick(["stop", "break"]))
            for rank in pick([range(self.size), range(self.size), [0]])
        }
        self.storage_is_broken = self.chance(0.03)
        self.epoch_length = pick([None, None, self.settings.microbatches + 1])
        self.tasks = pick([{}, {}, TASKS])
        self.maps = MAPS if seed % 4 == 3 else {}
        if self.maps and self.tasks:
            self.tasks = TASKS | {3: [(4, False, True, True)]}  # a map after the batches
        self.faults_left = pick([1, 2, 3, 5])
        self.now, self.queue, self.immediate, self.order = 0.0, [], deque(), itertools.count()
        self.lives, self.dead, self.history, self.stored = {}, {}, {}, {}
        self.boards = defaultdict(lambda: SimpleNamespace(values={}, waiters=[]))
        self.epoch, self.record, self.coordinator = 0, ProtocolRecord(), None
        self.leaders, self.corrupt, self.done = set(), set(), False
        self.results = defaultdict(dict)  # by task and life
        self.finished_items = {}  # by task and item: the lives that had the result at once
        self.refused = set()
        self.differing = set()  # lives whose script lacks some state

    def run(self):
        self.restart_coordinator()
        for replica in range(self.replicas):
            self.start(replica)
        self.at(BEAT, self.beat)
        while not self.done:
            if self.immediate:
                self.immediate.popleft()()
                continue
            self.now, _, action, arguments = heapq.heappop(self.queue)
            assert self.now < GIVE_UP, "the job does not finish"
            action(*arguments)

    def at(self, time, action, *arguments):
        heapq.heappush(self.queue, (time, next(self.order), action, arguments))

    def soon(self, action):
        self.immediate.append(action)

    def chance(self, probability):
        return self.random.random() < probability

    def delay(self):
        return self.random.random() * (1.0 if self.chance(0.03) else 0.03)

    def say(self, *words):
        if self.verbose:
            print(f"{self.now:8.3f}", *words)

    # The network. Messages may be lost or overtake each other.

    def send_status(self, life):
        status = life.member.status()
        if status and life.alive and not life.cut_off and not self.chance(self.loss):
            self.at(self.now + self.delay(), self.receive_status, self.coordinator, status)

    def receive_status(self, coordinator, status):
        if coordinator and coordinator is self.coordinator:
            coordinator.receive(status, self.now)
            self.advance()

    def receive_order(self, life, order):
        if life.alive and not life.cut_off:
            self.say("life", life.number, "hears", order)
            life.hear(order)

    def beat(self):
        for life in list(self.lives.values()):
            if not life.finished:
                life.beat()
        self.advance()
        self.at(self.now + BEAT, self.beat)

    def signal(self, signal):
        if self.coordinator:
            self.say(signal)
            self.coordinator.observe(signal, self.now)
            self.advance()

    def advance(self):
        if not self.coordinator or not (effects := self.coordinator.advance(self.now)):
            return
        self.record = self.coordinator.record()
        # A fault strikes where something happens, often between two sends.
        fault_at = None
        if self.faults_left and self.chance(0.15):
            self.faults_left -= 1
            fault_at = self.random.randrange(len(effects))
        coordinator = self.coordinator
        for number, effect in enumerate(effects):
            if number == fault_at:
                self.fault()
            if not isinstance(effect, Send):
                self.say(effect)
                self.act(effect)
            elif self.coordinator is coordinator and not self.chance(self.loss):  # noqa: SIM102
                if life := self.lives.get(effect.life):
                    self.at(self.now + self.delay(), self.receive_order, life, effect.order)

    # Faults.

    def fault(self):
        kinds = self.random.choice(
            ["crash", "crash", "all", "coordinator", "cut", "retire", "sever"]
            + ["coordinator cut", "coordinator crash"] * 2
        )
        lives = list(self.lives.values())
        self.say("FAULT", kinds)
        if "coordinator" in kinds and self.coordinator:
            self.coordinator = None
            self.at(self.now + 20 * self.delay(), self.restart_coordinator)
        if not lives:
            return
        victim, later = self.random.choice(lives), self.now + 2 * self.delay()
        if "crash" in kinds or kinds == "all":
            for life in lives if kinds == "all" else [victim]:
                self.at(later, self.end, life, "SIGKILL")
        elif "cut" in kinds and not any(life.cut_off for life in lives):
            self.at(later, self.cut, victim, self.random.choice([1, 5, 15]))
        elif kinds == "retire":
            self.at(later, self.signal, signals.Retire(victim.number, "drain"))
        elif kinds == "sever" and victim is not lives[0]:
            self.at(later, self.signal, signals.Severed(((victim.number, lives[0].number),)))

    def cut(self, life, seconds):
        def silent():
            if life.cut_off:
                self.signal(signals.Silent(life.number, life.replica, Cause("host", "silent")))

        def mend():
            life.cut_off = False
            self.signal(signals.Audible(life.number))

        life.cut_off = True
        self.at(self.now + 3, silent)
        self.at(self.now + seconds, mend)

    def restart_coordinator(self):
        self.epoch += 1
        self.say("coordinator", self.epoch, self.record)
        names = (f"branch{self.epoch}.{number}" for number in itertools.count())
        self.coordinator = Coordinator(self.epoch, self.record, self.now, names.__next__)
        self.signal(self.config)
        for life in [life for life, _ in self.record.members if life in self.dead]:
            self.at(self.now + self.delay(), self.signal, self.dead[life])

    # The supervisor.

    def start(self, replica):
        number = len(self.lives) + len(self.dead) + 1
        life = self.lives[number] = Life(self, number, replica)
        for worker in life.workers:
            self.at(self.now + self.restart_seconds + 5 * self.delay(), worker.resume)

    def end(self, life, reason, cause=None):
        if life.alive:
            assert "this replica missed" not in reason, "a stale replica was given a plan"
            life.alive = False
            self.leaders.discard(life.number)
            del self.lives[life.number]
            lost = self.dead[life.number] = signals.Lost(
                life.number, life.replica, cause or Cause("killed", reason, injected=True)
            )
            self.at(self.now + self.delay(), self.signal, lost)
            self.start(life.replica)

    def act(self, effect):
        match effect:
            case events.Began(step, branch):
                self.history[branch, step] = self.restored(step)
            case events.Healed(_, life) | signals.Contributed(life) if life in self.lives:
                self.lives[life].trusted = True
            case signals.Dismissed(number, cause) if number in self.lives:
                life = self.lives[number]
                self.check_dismissal(life, cause)
                life.trusted = False
                self.refused |= {str(number)} if cause.kind == "differs" else set()
                # One that is cut off cannot be ended, and comes back with its old state.
                self.at(self.now + (20 if life.cut_off else self.delay()), self.end, life, "out")
            case signals.Over(_, _, members):
                self.over(effect)
                # They are released, even one that never hears so: a restart replaces the leader.
                for life in self.lives.keys() & members:
                    self.lives[life].trusted = False

    def over(self, signal):
        assert signal.outcome == "done" or self.storage_is_broken or "job.map" in signal.text, (
            signal
        )
        self.done |= signal.outcome != "done"

    # The script.

    def ending(self, worker, step):
        return self.endings.get((worker.life.replica, worker.index)) if step == 2 else None

    def healed(self, worker):
        life, state = worker.life, worker.rank.plan.state
        fresh = worker.index == 0 and state.step and not worker.rank.report.started
        if fresh and not life.trusted and self.chance(0.15):
            self.differing.add(life)

    def building(self, replica):
        return ""

    def compute(self, worker, position, thorough):
        """What an audit sees of a gradient."""

    def sum(self, plan, shares):
        """Another generation's sum has other bytes, as it does without exact=True."""
        return plan.id, tuple(sorted(microbatch for share in shares for microbatch, _ in share))

    def room(self, cursor):
        length = self.epoch_length
        return length and len(cursor.orphans) + length - cursor.fresh % length

    def did(self, worker, task, item):
        pass

    def count(self, life, items):
        return items

    def item_seconds(self, worker, item):
        """None leaves it to chance."""

    def handed_in(self, life, claim):
        for item, keeper in claim.copies.items():
            self.finished_items[claim.task, item] = {life.number, keeper}

    def check_item(self, worker, task, item):
        """A new coordinator knows only of the copies that it has been told of."""
        holders = self.finished_items.get((task, item), set()) - {worker.life.number}
        holders &= dict(self.record.members).keys() & self.lives.keys()
        assert self.epoch > 1 or not holders, "a finished item is computed again"

    def spoiled(self, state):
        used = (each for task, each in self.results.items() if task.startswith(f"{state.id} map"))
        members = dict(self.record.members)
        parcels = (parcel for each in used for k in each if k in members for parcel in each[k])
        return any(parcel.digest in self.refused for parcel in parcels)

    def passed(self, life, task, results):
        members = dict(self.record.members).keys() & self.lives.keys()
        self.results[task][life.number] = results
        used = {self.results[task][each] for each in members & self.results[task].keys()}
        assert len(used) <= 1, "members go on with different results of one task"

    @property
    def ending_heard(self):
        return self.record.ending and self.record.ending.step < self.settings.steps

    def failpoint(self, worker, phase, step):
        """Seconds for which the worker stands still here."""
        return 0

    def pace(self, worker):
        """Seconds for a microbatch; 0 leaves it to chance."""
        return 0

    def finish(self, worker):
        life = worker.life
        if not life.finished and worker.rank.leads:
            self.leaders.add(life.number)
            assert len(self.leaders) == 1, "two replicas lead the script's ending"
            self.at(self.now + 1.0, self.exit, life)
        life.finished = True
        steps = (2, 3, self.settings.steps) if self.endings else (self.settings.steps,)
        if self.size == 1 and set(self.endings.values()) == {"stop"} and self.ending_heard:
            steps = (2,)
        assert worker.value == self.history[worker.rank.holds], "a replica left with a stale state"
        assert len(worker.value) in steps, "a replica left the loop without the final state"

    def exit(self, life):
        self.done = life.alive

    # Collectives, storage and the invariants.

    def board(self, plan, worker, what):
        return self.boards[plan.id, worker.index, what]

    def offer(self, plan, worker, what, value):
        board = self.board(plan, worker, what)
        board.values[plan.index] = value
        for waiter in board.waiters:
            waiter.wake()

    def store(self, worker, state):
        assert self.history[state.id] == worker.value, "a stale state was stored"
        self.stored[state.branch.serial, state.step] = state, worker.value

    def newest(self, worker):
        return found_in(self.stored)

    def restored(self, step):
        values = [value for (_, at), (_, value) in sorted(self.stored.items()) if at == step]
        return values[-1] if values else ()

    def applied(self, worker, state):
        value = worker.value
        assert self.history.setdefault(state.id, value) == value, "two histories"
        used = [microbatch for _, microbatches in value for microbatch in microbatches]
        everything = list(range(state.cursor.fresh))
        assert sorted([*used, *state.cursor.orphans]) == everything, "not exactly once"

    def check_holder(self, worker, plan):
        assert worker.value == self.history.get(plan.state.id, "none"), "a stale replica takes part"

    def check_dismissal(self, life, cause):
        """The coordinator may drop an intact replica only while it believes in another."""
        status = life.trusted and life.member.status()
        past_the_end = status and status.holds and status.holds[1] == 2 and self.ending_heard
        if status and status.holds and not (status.split or life.finished or past_the_end):
            if status.unchecked:
                return  # it cannot carry the job's training alone
            others = dict(self.record.members).keys() - {life.number}
            assert others, f"the last intact replica was dismissed: {cause}"


def found_in(stored):
    if not stored:
        return Found("scratch"), ()
    state, value = stored[max(stored)]
    where = state.step, state.cursor, state.branch, state.branch.serial
    return Found("memory", *where, state.rollbacks), value


def check(seeds, world=World):
    for seed in seeds:
        try:
            world(seed).run()
        except Exception as error:
            module = "simulation" if world is World else "features"
            error.add_note(f"replay it: python -m tests.protocol.{module} {seed}")
            raise


def main(world):
    numbers = [int(word) for word in sys.argv[1:]]
    if len(numbers) == 1:
        world(numbers[0], verbose=True).run()
    else:
        check(range(*numbers), world)
        print(f"{len(range(*numbers))} schedules hold the invariants")


if __name__ == "__main__":
    main(World)
