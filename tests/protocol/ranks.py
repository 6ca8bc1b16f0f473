"""A model of the training process, for the simulation: state is the list of what it applied."""

from collections import deque

from msgspec.structs import replace

from paft.protocol.member import Member, Planned, RankReport, Ready, Stopping
from paft.protocol.messages import Activity, Dismiss, Found, Plan, Vote


class Life:
    """One start of a replica, with the real `Member` between its ranks and the coordinator."""

    def __init__(self, world, number, replica):
        self.world, self.number, self.replica = world, number, replica
        self.member = Member(number, replica, world.size)
        self.ranks = [Rank(world, self, rank) for rank in range(world.size)]
        self.alive, self.cut_off, self.finished, self.trusted = True, False, False, False
        self.said = None

    def hear(self, order):
        epoch = self.member.epoch
        self.announce(self.member.hear(order))
        if self.member.epoch > epoch or (isinstance(order, Plan) and order.kind == "finish"):
            self.world.send_status(self)

    def report(self, report):
        self.announce(self.member.report(report))
        if (news := self.member.news()) != self.said:
            self.said = news
            self.world.send_status(self)

    def announce(self, notices):
        for notice in notices:
            for rank in self.ranks:
                rank.deliver(notice)


class Rank:
    def __init__(self, world, life, index):
        self.world, self.life, self.index = world, life, index
        self.latest = RankReport(index, f"host{life.replica % 2}", world.settings)
        self.plans, self.ready, self.stopping = deque(), None, None
        self.value = None  # one entry a step: who summed it, and which microbatches
        self.script, self.until = self.run(), None

    def report(self, **changes):
        activity = Activity(self.latest.activity.progress + 1)
        self.latest = replace(self.latest, activity=activity, **changes)
        self.life.report(self.latest)

    def deliver(self, notice):
        match notice:
            case Planned(plan):
                self.plans.append(plan)
            case Ready(plan):
                self.ready = plan
            case Stopping():
                self.stopping = notice
            case Dismiss(_, reason):
                self.world.end(self.life, reason)
        self.wake()

    def wake(self):
        self.world.soon(self.resume)

    def resume(self):
        while self.life.alive and self.script and (not self.until or self.until()):
            self.until = next(self.script, None)
            if self.until is None:
                self.script = None

    def pause(self):
        time = self.world.now + self.world.delay()
        self.world.at(time, self.resume)
        yield lambda: self.world.now >= time

    def next_plan(self):
        yield lambda: self.plans
        return self.plans.popleft()

    def run(self):
        world = self.world
        self.report()
        plan, staged, holds = (yield from self.next_plan()), None, None
        while plan.kind != "finish":
            last, result = plan, None
            if plan.state is None:
                yield from self.restore(plan)
            elif holds == plan.state.id or not plan.heals or (yield from self.heal(plan)):
                holds = plan.state.id
                world.check_holder(self, plan)
                if plan.kind == "train" and world.stops(self.life, plan.state.step):
                    plan = yield from self.stop(plan)
                    continue
                world.offer(plan, self, "state", self.value)
                staged = plan.state if plan.keep else staged
                if plan.kind == "train":
                    result = yield from self.reduce(plan)
                elif plan.keep:
                    world.store(plan.state, self.value)
                if result or plan.kind != "train":
                    self.report(vote=Vote(plan.id, hash(self.value) if plan.verify else None))
            plan = yield from self.next_plan()
            if last.kind == "train" and plan.state and plan.number == last.number + 1:
                assert result, "a step was committed for a member that does not hold its sum"
                if staged == last.state and plan.agreed:
                    world.store(staged, self.value)
                self.value, holds = (*self.value, result), plan.state.id
                world.applied(plan.state, self.value)
        world.finish(self, plan)

    def restore(self, plan):
        yield from self.pause()
        state, self.value = self.world.newest()
        found = Found("scratch")
        if state:
            found = Found("memory", state.step, state.cursor, state.branch, state.branch.serial)
        self.report(vote=Vote(plan.id, hash(self.value), found))

    def stop(self, plan):
        self.report(quit=plan.state.step)
        while plan.kind == "train":
            plan = yield from self.next_plan()
        return plan

    def heal(self, plan):
        self.value = None
        states = yield from self.collect(plan, "state", plan.donors)
        if not states:
            return False
        assert len(set(states)) == 1, "the donors' states differ"
        self.value = states[0]
        self.report(healed=plan.id)
        yield lambda: self.ready == plan.id or self.plans
        return self.ready == plan.id

    def reduce(self, plan):
        self.report(started=plan.state.step + 1)
        yield from self.pause()
        self.world.offer(plan, self, "sum", tuple(map(plan.state.cursor.microbatch, plan.share)))
        shares = yield from self.collect(plan, "sum", range(plan.size))
        # Another generation's sum has other bytes, as it does without exact=True.
        return shares and (plan.id, tuple(sorted(each for share in shares for each in share)))

    def collect(self, plan, what, members):
        """A collective: it may succeed for some members, and fail or hang for others."""
        board = self.world.board(plan, self, what)
        board.waiters.append(self)
        yield lambda: self.plans or all(member in board.values for member in members)
        yield from self.pause()
        if self.plans:
            return None
        if plan.size > 1 and self.world.chance(self.world.group_failures):
            self.report(trouble=(plan.id, "connection reset"))
            return None
        return [board.values[member] for member in members]
