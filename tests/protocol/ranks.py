"""The real `Rank` and `Member`, around a model of the tensors: a list of the sums applied."""

from collections import defaultdict

from msgspec.structs import replace

from paft.protocol.history import start_after
from paft.protocol.member import Member, RankReport
from paft.protocol.messages import Claim, Dismiss, Given, Parcel
from paft.protocol.plans import FinishPlan
from paft.protocol.rank import Action, Ended, Fatal, Rank, Trouble, Voted
from paft.protocol.votes import CheckVote, MergeVote, RestoreVote, SaveVote, TrainVote

VOTES = {"train": TrainVote, "merge": MergeVote, "check": CheckVote, "save": SaveVote}


class Life:
    """One start of a replica."""

    def __init__(self, world, number, replica):
        self.world, self.number, self.replica = world, number, replica
        self.member = Member(number, replica, world.size)
        self.workers = [Worker(world, self, index) for index in range(world.size)]
        self.alive, self.cut_off, self.finished, self.trusted = True, False, False, False
        self.said, self.shelf = None, defaultdict(dict)  # by task: each parcel's item

    def hear(self, order):
        epoch = self.member.epoch
        self.announce(self.member.hear(order))
        if self.member.epoch > epoch or isinstance(order, FinishPlan):
            self.world.send_status(self)

    def report(self, report):
        self.announce(self.member.report(report))
        if (news := self.member.news()) != self.said:
            self.said = news
            self.world.send_status(self)

    def beat(self):
        for worker in self.workers:
            if worker.arrived:
                self.announce(self.member.report(worker.rank.report))
        self.world.send_status(self)

    def announce(self, notices):
        for notice in notices:
            for worker in self.workers:
                worker.rank.hear(notice)
                worker.wake()
            if isinstance(notice, Dismiss):
                self.world.end(self, notice.reason)


class Worker:
    """Drives a rank as a training process does. Its generators yield what they wait for."""

    def __init__(self, world, life, index):
        self.world, self.life, self.index = world, life, index
        report = RankReport(index, f"host{life.replica % 2}", world.settings)
        report = replace(report, site=world.building(life.replica), shelf=str(life.number))
        self.rank = Rank(report, leads=life.number == 1)
        self.value = None  # one entry a step: who summed it, and which microbatches
        self.joining = None  # all buildings' values, in an outer round
        self.staged, self.uploading, self.arrived = None, False, False
        self.script, self.until = self.main(), None

    def wake(self):
        self.world.soon(self.resume)

    def resume(self):
        while self.life.alive and self.script and (not self.until or self.until()):
            self.until = next(self.script, None)
            if self.until is None:
                self.script = None

    def pause(self, seconds=None):
        time = self.world.now + (self.world.delay() if seconds is None else seconds)
        self.world.at(time, self.resume)
        yield lambda: self.world.now >= time

    def main(self):
        rank, self.arrived = self.rank, True
        self.life.report(rank.report)
        try:
            while (yield from self.run(rank.next_step())):
                for number, count in enumerate(self.world.maps.get(rank.plan.step, ())):
                    yield from self.task(rank.plan.step, f"map {number}", count, is_map=True)
                yield from self.step()
                step = len(self.value)
                yield from self.failpoint("optimizer", step)
                for number, task in enumerate(self.world.tasks.get(step, ()) if rank.holds else ()):
                    yield from self.task(step, number, *task)
                ending = self.world.ending(self, step)
                if ending == "stop":
                    rank.stop()
                elif isinstance(ending, tuple):
                    rank.roll_back(*ending)
                    yield from self.run(rank.await_record())
                    yield from self.failpoint("asked", step)
                elif ending == "break":
                    yield from self.run(rank.leave())
                    break
        except Ended:
            self.life.finished = True
        else:
            self.world.finish(self)

    def step(self):
        rank, before, world = self.rank, self.rank.plan.state, self.world
        rank.begin_batches()
        while True:
            plan = rank.plan
            world.check_holder(self, plan)
            if not plan.attempt:
                shares, result = yield from self.reduce(plan)
            else:
                assert isinstance(result, Voted), "a member is to vote again, and has no sum"
                result = yield from self.replay(plan, result.vote)
            rank.take(result)
            self.speak()
            yield from self.failpoint("commit", plan.step)
            if (yield from self.run(rank.outcome())):
                break
        assert rank.report.vote.plan == plan.id, "a member does not hold its sum, and it committed"
        if self.staged == before and rank.plan.agreed:
            self.store(before)
        assert self.life not in world.differing, "a replica that differs has taken a step"
        assert not world.spoiled(before), "a step has used the results of a refused replica"
        self.value = (*self.value, world.sum(plan, shares))
        if rank.holds:
            world.applied(self, rank.plan.state)

    def reduce(self, plan):
        world, microbatches = self.world, tuple(map(plan.state.start.microbatch, plan.share))
        self.rank.work(*microbatches[:1])
        yield from self.failpoint("forward", plan.step)
        yield from self.pause(world.pace(self) * len(microbatches) or None)
        gradients = tuple(world.compute(self, position, plan.audit) for position in plan.share)
        world.offer(plan, self, "differs", bool(plan.replay) and self.life in world.differing)
        world.offer(plan, self, "sum", tuple(zip(microbatches, gradients, strict=True)))
        shares = yield from self.collect("sum", range(plan.size))
        yield from self.failpoint("vote", plan.step)
        if isinstance(shares, Trouble):
            return shares, shares
        if plan.replay and self.life in world.differing:
            yield from self.run(self.rank.give_up(mismatch="its gradient differs"))
        if any(world.board(plan, self, "differs").values.values()):
            return shares, Trouble("a peer's gradient differs")
        if plan.replay:
            self.rank.checked()
        assert not self.rank.report.unchecked, "a joiner votes for a step with no check"
        return shares, self.vote(gradients=tuple(filter(None, gradients)))

    def replay(self, plan, vote):
        self.rank.work()
        yield from self.pause()
        more = (self.world.compute(self, at, True) for at in plan.replays[len(vote.replays) :])
        return Voted(replace(vote, plan=plan.id, replays=(*vote.replays, *more)))

    def task(self, step, label, count, for_leader=False, large=False, is_map=False):
        """No two lives make the same result. A parcel must come from a life that has it."""
        rank, life, world = self.rank, self.life, self.world
        name, place, made = f"{rank.holds} {label}", rank.report.place, {}
        given = Given(count := world.count(life, count), 0) if is_map else None
        claim = Claim(name, count, 0, place, for_leader=for_leader, given=given, holds=rank.holds)
        first = claim
        while (grant := (yield from self.run(rank.claim(claim)))).sources or not grant.results:
            world.handed_in(life, claim)
            results, copies = {}, {}
            if grant.recount:
                results = {item: parcel for parcel, item in life.shelf[name].items()} | made
            for item in grant.items:
                if item not in made:
                    made[item] = yield from self.make(step, name, item, large or is_map)
                    if is_map:
                        rank.note_item(world.item_seconds(self, item) or 0.01)
                results[item] = made[item]
                if grant.keepers and (keeper := (yield from self.spread(name, made[item], grant))):
                    copies[item] = keeper
            fetched = bool(grant.sources) and (yield from self.fetch(step, name, grant))
            news = {"results": results, "copies": copies, "version": grant.version}
            claim = replace(first, fetched=fetched, **news)
        rank.release()
        assert len(grant.results) == count, "results are missing"
        held = all(each in life.shelf[name] for each in grant.results)
        assert held or not (large or is_map), "a member goes on without a parcel"
        world.passed(life, name, grant.results)
        yield from self.failpoint("passed", step)

    def make(self, step, name, item, large):
        self.world.check_item(self, name, item)
        self.rank.work()
        yield from self.failpoint("task", step)
        yield from self.pause(self.world.item_seconds(self, item))
        self.world.did(self, name, item)
        if not large:
            return bytes([item, self.life.number])
        self.life.shelf[name][parcel := Parcel(str(self.life.number), item)] = item
        return parcel

    def spread(self, name, parcel, grant):
        """Return the first life that has a copy."""
        life, world, keepers = self.life, self.world, []

        def arrive(number):
            keeper = world.lives.get(number)
            if keeper and life.alive and not (life.cut_off or keeper.cut_off):
                keeper.shelf[name][parcel] = life.shelf[name][parcel]
                keepers.append(number)
                self.wake()

        for number in grant.keepers:
            world.at(world.now + world.delay(), arrive, number)
        over = next(self.pause(2.0))
        yield lambda: keepers or over()
        return next(iter(keepers), None)

    def fetch(self, step, name, grant):
        yield from self.failpoint("fetch", step)
        yield from self.pause()
        for item, address in grant.sources.items():
            source, parcel = self.world.lives.get(int(address)), grant.results[item]
            if source and not source.cut_off and parcel in source.shelf[name]:
                self.life.shelf[name][parcel] = item
            elif parcel not in self.life.shelf[name]:
                yield from self.pause(1.0)
                return False
        return True

    def run(self, script):
        result = None
        while True:
            try:
                wanted = script.send(result)
            except StopIteration as end:
                return end.value
            finally:
                self.speak()
            result = yield from self.do(wanted)

    def speak(self):
        if self.rank.urgent:
            self.rank.sent()
            self.life.report(self.rank.report)

    def do(self, wanted):
        world, plan = self.world, self.rank.plan
        match wanted:
            case Action.RESTORE:
                return (yield from self.restore())
            case Action.HEAL:
                return (yield from self.heal())
            case Action.HEAL_AGAIN:
                states = yield from self.collect("state", plan.heal.donors)
                return states if isinstance(states, Trouble) else None
            case Action.PREPARE | Action.DONATE_AGAIN:
                world.check_holder(self, plan)
                world.offer(plan, self, "state", self.value)
                self.staged = plan.state if plan.keep else self.staged
                if plan.index in plan.heal.donors:
                    yield from self.failpoint("donate", plan.step)
            case Action.CLOSE:
                if plan.keep and world.storage_is_broken:
                    return Fatal("the disk is full")
                if plan.keep:
                    self.store(plan.state)
                if plan.kind == "save":
                    return self.vote()
                return self.vote(kept=world.kept(self) if plan.lists else (), can_restart=True)
            case Action.MERGE:
                world.offer(plan, self, "outer", (plan.sites.own, self.value))
                values = yield from self.collect("outer", range(plan.size))
                self.joining = values
                return values if isinstance(values, Trouble) else self.vote()
            case Action.APPLY_MERGE:
                self.value = world.join(self.value, dict(self.joining))
            case Action.REWIND:
                pass
            case _:
                yield wanted
        return None

    def failpoint(self, phase, step):
        if seconds := self.world.failpoint(self, phase, step):
            yield from self.pause(seconds)
        yield lambda: self.life.alive

    def vote(self, **fields):
        plan, world = self.rank.plan, self.world
        digest = hash((self.value, self.life in world.corrupt)) if plan.verify else None
        after = plan.state.after(plan.count, plan.missing) if plan.kind == "train" else plan.state
        fields |= {"pace": world.pace(self)} if plan.kind == "train" else {}
        room = world.room(after.start)
        return Voted(VOTES[plan.kind](plan.id, digest, room, uploading=self.uploading, **fields))

    def store(self, state):
        self.world.store(self, state)
        self.uploading = True
        self.world.at(self.world.now + self.world.delay(), setattr, self, "uploading", False)

    def restore(self):
        yield from self.failpoint("restore", 0)
        yield from self.pause()
        found, self.value = self.world.newest(self)
        self.world.differing.discard(self.life)
        start = start_after(found.step, found.cursor, self.rank.plan.rollbacks or found.rollbacks)
        return Voted(
            RestoreVote(self.rank.plan.id, hash(self.value), self.world.room(start), found=found)
        )

    def heal(self):
        self.value = None
        yield from self.failpoint("heal", self.rank.plan.step)
        states = yield from self.collect("state", self.rank.plan.heal.donors)
        if isinstance(states, Trouble):
            return states
        assert len(set(states)) == 1, "the donors' states differ"
        self.value = states[0]
        self.world.healed(self)
        return None

    def collect(self, what, members):
        """A collective: it may succeed for some members, and fail or hang for others."""
        rank, plan = self.rank, self.rank.plan
        rank.wait()
        board = self.world.board(plan, self, what)
        board.waiters.append(self)
        yield lambda: rank.superseded or all(member in board.values for member in members)
        yield from self.pause()
        if rank.superseded:
            return Trouble("the generation is over")
        if plan.size > 1 and self.world.chance(self.world.group_failures):
            return Trouble("connection reset")
        return [board.values[member] for member in members]
