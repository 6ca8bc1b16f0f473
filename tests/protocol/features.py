"""The simulation of exact jobs with buildings, DiLoCo, audits, rollbacks and former coordinators.

Besides the invariants, a job must end with the value that no fault would have given it:

    python -m tests.protocol.features 1234
    python -m tests.protocol.features 0 100000
"""

import random
from collections import defaultdict
from itertools import combinations

from msgspec.structs import replace

from paft import events
from paft.checkpoint.store.format import Name
from paft.protocol import signals
from paft.protocol.coordinator import rollbacks as asked
from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.coordinator.state import Send
from paft.protocol.rules.buildings import parts
from paft.protocol.rules.gradients import agree
from paft.protocol.votes import Found, Gradient, Measure
from paft.training.recovery.holds import allowed
from tests.protocol.simulation import BEAT, World, found_in, main

SIZES = {"huge": 1e6, "nan": float("nan"), "bit": 1.0}


class Featured(World):
    """A step's entry in a value is (what its sum or its outer step gave, its microbatches)."""

    def __init__(self, seed, verbose=False):
        super().__init__(seed, verbose)
        pick = self.random.choice
        self.buildings = min(self.replicas, pick([1, 2, 2, 3]))
        self.settings = replace(
            self.settings,
            steps=pick([4, 5, 6]),
            exact=True,
            shrink=False,
            buildings=self.buildings,
            outer_every=pick([0, 2, 3]),
            audit_every=pick([0, 1, 1]),
        )
        self.storage_is_broken, self.epoch_length = False, None
        self.stops = pick([{}, {}, {0}, set(range(self.replicas))])  # after step 3
        self.askers = pick([{}, {}, {0}, set(range(self.replicas))]) if not self.stops else {}
        self.request = signals.RollBack("theirs", pick([0, 2, 3]), pick([0, 1]))
        self.operator = not self.askers and not self.stops and self.chance(0.4)
        self.fault_kind, self.bad_from = pick(list(SIZES)), pick([2, 3])
        self.bad_life = pick([None, *range(1, self.replicas + 1)])
        self.dice = random.Random(-seed)  # for what leaves the other choices as they are
        others = range(1, self.replicas + 1) if self.bad_life and self.fault_kind == "nan" else ()
        self.bad_lives = {self.bad_life, *(life for life in others if self.dice.random() < 0.4)}
        # A lone replica can find only a fault that comes and goes.
        self.flaky = self.replicas == 1 and self.dice.random() < 0.8
        self.pledges, self.returned = set(), False  # in storage; from a script's roll_back()
        self.slipped = self.caught = False  # a wrong gradient, when too few were there to tell
        if self.stops:
            self.config = signals.Configure(self.replicas, self.replicas)
        self.stored, self.history = defaultdict(dict), {}
        self.finishers, self.former = [], []

    def run(self):
        super().run()
        assert self.finishers or (self.maps and self.refused), "nobody left the loop"

    # A coordinator that is frozen, or cut off, and comes back without knowing of the election.

    def fault(self):
        if self.coordinator and self.chance(0.2):
            self.say("FAULT a frozen coordinator")
            former, self.coordinator = self.coordinator, None
            self.at(self.now + 20 * self.delay(), self.restart_coordinator)
            self.at(self.now + self.random.choice([0.1, 1, 4]), self.thaw, former, self.record)
        else:
            super().fault()

    def thaw(self, former, record):
        self.former.append((former, record))
        self.at(self.now + 4 * BEAT, self.former.remove, self.former[-1])

    def send_status(self, life):
        super().send_status(life)
        if self.former and life.alive and not life.cut_off and (status := life.member.status()):
            self.at(self.now + self.delay(), self.tell_former, self.former[0], status)

    def tell_former(self, known, status):
        """It acts for as long as it has nothing to store, which would show it its successor."""
        former, record = known
        if known not in self.former or former.record() != record:
            return
        former.receive(status, self.now)
        effects = former.advance(self.now)
        for effect in effects if former.record() == record else ():
            if isinstance(effect, Send) and (life := self.lives.get(effect.life)):
                self.at(self.now + self.delay(), self.receive_order, life, effect.order)

    def relaunch(self):
        """Only storage is left."""
        self.say("FAULT the whole job")
        self.record, self.former, self.bad_lives = ProtocolRecord(), [], set()
        self.coordinator, self.askers = None, {}
        for life in list(self.lives.values()):
            self.end(life, "SIGKILL")
        self.restart_coordinator()

    # The supervisor and the script.

    def failpoint(self, worker, phase, step):
        if phase == "asked" and worker.rank.report.request:
            self.returned, plan = True, worker.rank.plan
            self.pledges |= set(asked.owed(self.settings, [worker.rank.report.request], plan.state))
            if (chance := self.dice.random()) < 0.1:
                self.soon(self.relaunch)
            elif chance < 0.4:
                self.end(worker.life, "SIGKILL")
        return 0

    def beat(self):
        if self.operator and self.history and max(key[0][1] for key in self.history) >= 3:
            self.signal(self.request)
        super().beat()

    def act(self, effect):
        match effect:
            case signals.RollBackAnswer(error=error):
                assert error in ("", "the job has ended"), error
                self.operator = False
            case signals.Dismissed(life, cause) if cause.kind == "miscomputed":
                assert life in self.bad_lives or self.slipped, "a false alarm"
                owed = {each.step for each in self.record.requests if each.by == "audit"}
                assert owed <= {each.step for each in self.pledges}, "a verdict is not in storage"
                self.caught |= self.bad_lives == {life}
                if self.caught and not self.operator and self.dice.random() < 0.3:
                    self.soon(self.relaunch)
                assert cause.rank == self.size - 1, "another rank is blamed"
                super().act(effect)
            case events.Began():
                pass
            case _:
                super().act(effect)

    def building(self, replica):
        return str(replica % self.buildings)

    def ending(self, worker, step):
        replica, state = worker.life.replica, worker.rank.plan.state
        if step == 3 and replica in self.askers and worker.value[2][1] == self.data(3, 0):
            return (2, 1) if state and not any(r.skip for r in state.rollbacks) else None
        return "stop" if step == 3 and replica in self.stops else None

    def data(self, step, skipped):
        count = self.settings.microbatches
        return tuple(range((step - 1 + skipped) * count, (step + skipped) * count))

    def compute(self, worker, position, thorough):
        if not self.settings.audit_every:
            return None
        plan = worker.rank.plan
        bad = worker.life.number in self.bad_lives and worker.index == self.size - 1
        wrong = bad and plan.step >= self.bad_from and not (self.flaky and self.dice.random() < 0.6)
        norm = SIZES[self.fault_kind] if wrong else 1.0
        measure = Measure(norm, norm, int(wrong)) if thorough else Measure(norm)
        return Gradient(position, ((measure,),))

    def sum(self, plan, shares):
        ours = [pair for member in plan.sync_group for pair in shares[member]]
        right = ((Measure(1.0),),), ((Measure(1.0, 1.0, 0),),)
        wrong = any(gradient and gradient.ranks not in right for _, gradient in ours)
        if wrong and not self.is_void(plan):
            sound = (g for _, g in ours if g.ranks in right)
            assert self.flaky or not any(sound), "a wrong gradient counts"
            self.slipped = True
        everything = tuple(sorted(microbatch for share in shares for microbatch, _ in share))
        return (*sorted(microbatch for microbatch, _ in ours), *["wrong"] * wrong), everything

    def is_void(self, plan):
        """It was taken after another member had stopped, and its members heal back."""
        return plan.step == 4 and (self.stops or self.askers) and not plan.sites.independent

    def join(self, value, values):
        assert len(values) == self.buildings, "a building is left out of an outer step"
        if value[-1][0][:1] == ("joined",):
            return value
        return (*values[0][:-1], (("joined", hash(tuple(sorted(values.items())))), value[-1][1]))

    def undisturbed(self, steps, rollbacks):
        every, count = self.settings.outer_every, self.settings.microbatches
        skips = {}
        for each in (each for each in rollbacks if each.skip is not None):
            skips = {at: n for at, n in skips.items() if at < each.step} | {each.step: each.skip}
        values = dict.fromkeys(range(self.buildings if every else 1), ())
        for step in range(1, steps + 1):
            data = self.data(step, sum(n for at, n in skips.items() if at < step) // count)
            for building, part in enumerate(parts(count, len(values))):
                values[building] += ((tuple(data[at] for at in part), data),)
            if every and (step % every == 0 or step == steps):
                values = dict.fromkeys(values, self.join(values[0], values))
        return values[0]

    def finish(self, worker):
        life, steps = worker.life, len(worker.value)
        if not life.finished and worker.rank.leads:
            self.leaders.add(life.number)
            assert len(self.leaders) == 1, "two replicas lead the script's ending"
            self.at(self.now + 1.0, self.exit, life)
        life.finished = True
        self.finishers.append(worker)
        rollbacks = self.record.rollbacks
        assert steps in (self.settings.steps, *((3, 4) if self.stops else ())), "it ended early"
        if self.caught or not self.slipped:
            assert worker.value == self.undisturbed(steps, rollbacks), "a fault changed the result"
        if self.returned or len(self.askers) == self.replicas:
            assert sum(each.skip is not None for each in rollbacks) == 1, "not one rollback"

    # Storage, in which a building may miss a checkpoint, and the invariants.

    def folder(self, worker):
        plan = worker.rank.plan
        return self.stored[plan.sites.folder, worker.index]

    def store(self, worker, state):
        folder = self.folder(worker)
        if self.size > 1 or worker.rank.plan.kind == "save" or self.chance(0.8):
            folder[state.branch.serial, state.step] = state, worker.value

    def allowed(self, worker, rollbacks, limit):
        plan, allows = worker.rank.plan, allowed(rollbacks, limit)
        ranks = [self.stored[plan.sites.folder, rank] for rank in range(self.size)]
        whole = (key for key in ranks[0] if all(key in rank for rank in ranks))
        return {k: ranks[worker.index][k] for k in whole if allows(Name(k[0], "", k[1]))}

    def kept(self, worker):
        kept = self.allowed(worker, worker.rank.plan.state.rollbacks, None)
        return tuple(sorted({step for _, step in kept}))

    def newest(self, worker):
        plan = worker.rank.plan
        owed = (
            () if plan.rollback else tuple(sorted(self.pledges, key=lambda r: (r.serial, -r.step)))
        )
        found, value = found_in(self.allowed(worker, plan.rollbacks + owed, plan.limit))
        owed = tuple(each for each in owed if each.serial > found.latest_serial)
        found = replace(found, rollbacks=found.rollbacks + owed)
        if found.source == "scratch" and worker.value is not None:
            return Found("nothing"), worker.value
        serials = [serial for folder in self.stored.values() for serial, _ in folder]
        return replace(found, latest_serial=max(serials, default=0)), value

    def applied(self, worker, state):
        plan, vote = worker.rank.plan, worker.rank.report.vote
        for one, other in combinations((*vote.gradients, *vote.replays), 2):
            same = one.position != other.position or agree(one, other, None)
            assert same, "a step counts in which a replica disagreed with itself"
        key = state.id, plan.sites.folder, worker.index
        assert self.history.setdefault(key, worker.value) == worker.value, "two histories"

    def check_holder(self, worker, plan):
        self.pledges |= set(plan.owed)
        assert len(worker.value) == plan.state.step, "a stale replica takes part"
        every, step = self.settings.outer_every, plan.state.step
        if every and step and plan.kind == "train":
            joined = worker.value[-1][0][:1] == ("joined",)
            assert joined == (step % every == 0), "an outer step is missed, or is out of turn"

    def check_dismissal(self, life, cause):
        restores = self.stops or self.askers or self.settings.outer_every
        decided = any(request.decided for request in self.record.requests)
        if cause.kind not in ("rollback", "miscomputed") and not (restores or decided):
            super().check_dismissal(life, cause)

    @property
    def ending_heard(self):
        return False


if __name__ == "__main__":
    main(Featured)
