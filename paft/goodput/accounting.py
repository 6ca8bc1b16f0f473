"""Puts every second of a run into one part, in one pass over its event log."""

import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from paft import events
from paft.control.store.interface import Store
from paft.goodput.blame import Blame, Mean
from paft.goodput.log import natural, open_run, precedes_launch, run_state
from paft.goodput.steps import ProductiveTime, StepPace, overheads
from paft.goodput.summary import PART_NAMES, BuildingTotal, Costs, Interruption, Part, RunReport
from paft.text import counted

MOST_LISTED = 10_000  # interruptions; older ones are only counted
_LONGEST_TEXT = 1000  # characters of a cause


def account(run: Path | Store) -> RunReport:
    """Account for all of a run's time. Raise ``UserError`` if there is no log."""
    store = open_run(run) if isinstance(run, Path) else run
    live = store.is_live()  # asked first, or a run that ends meanwhile would seem to have crashed
    accountant = Accountant()
    for event in store.tail().read():
        accountant.add(event)
    return accountant.close(time.time() if live else None)


class Accountant:
    """Takes a log's events in order. To look at a run that goes on, close a deep copy."""

    def __init__(self, listed: int = MOST_LISTED) -> None:
        self._pace = StepPace()
        self._parts = dict.fromkeys(PART_NAMES, 0.0)
        self._blame = Blame(listed)
        self._history, self._generating = ProductiveTime(), ProductiveTime()
        self._report = RunReport()  # its counts are kept up, and the rest is filled in at the close
        self._outcome: events.Outcome | None = None
        self._exit_code: int | None = None
        self._now = 0.0
        self._booked = 0.0  # all time before this is in the parts
        self._phase: Part = "startup"  # where the time since then goes; "under_way" in the loop
        self._first: Part | None = None  # where a branch's first step puts its warm-up
        self._unnoticed = self._noticed_at = 0.0
        self._waiting_since: float | None = None
        self._refundable = 0.0  # what this short-handed stretch has been charged
        self._starts: dict[int, events.ReplicaStarted] = {}  # by life
        self._homes: dict[int, str] = {}  # each replica's building, if it has one
        self._struck: Counter[str] = Counter()  # interruptions, by building
        self._slot_seconds = 0.0
        self._step, self._stall, self._interval = Mean(), Mean(), Mean()
        self._held_by_saves = 0.0
        self._saved_at: float | None = None

    def add(self, event: events.Event) -> None:
        for ready, expected in self._pace.push(event):
            self._enter(ready, expected)

    def _enter(self, event: events.Event, expected: float | None) -> None:
        if precedes_launch(event):
            return
        if not self._report.started:
            self._report.started = self._booked = event.time
        before = self._now
        self._now = max(before, event.time)  # writers race, and clocks get set back
        match event:
            case events.Committed():
                self._commit(event, expected)
            case events.RunStarted():
                self._start(event, before)
            case events.Began():
                self._begin(event)
            case events.ReplicaStarted():
                self._starts[event.life] = event
                if event.building:
                    self._homes[event.replica] = event.building
            case events.ReplicaLost():
                self._lose(event)
            case events.Healed():
                self._blame.returning([event.replica])
            case events.Waiting() if self._waiting_since is None:
                self._waiting_since = self._now
            case events.CoordinatorStarted(restarted=True):
                self._interrupt("coordinator", "the coordinator restarted", self._now)
            case events.Saving(kind="durable"):
                self._report.checkpoints += 1
                if self._saved_at is not None:
                    self._interval.add(self._now - self._saved_at)
                self._saved_at = self._now
            case events.Power():
                self._report.power_ceiling_watts = event.ceiling
                self._report.peak_draw_watts = max(self._report.peak_draw_watts or 0.0, event.draw)
            case events.Finished():
                self._pass(self._now, "lost_work" if event.outcome == "failed" else "checkpoint")
                self._blame.forget_fresh()
                self._phase, self._outcome = "ending", event.outcome
            case events.RunEnded():
                self._pass(self._now, "lost_work")
                self._phase, self._exit_code = "ending", event.exit_code

    def _start(self, event: events.RunStarted, last_seen: float) -> None:
        if self._report.launches:
            self._pass(last_seen, "lost_work")
            self._blame.settle()
            state = run_state(False, self._outcome, self._exit_code)
            if state == "done":
                # Its work stands whatever comes next, and nobody waited for the next launch.
                self._history, self._generating = ProductiveTime(), ProductiveTime()
                self._booked = self._now
                self._blame.forget_fresh()
            else:
                if not self._blame.troubled:
                    verb = f"was {state}" if state in ("preempted", "stopped") else state
                    self._interrupt("relaunch", f"the launch {verb}", last_seen)
                self._phase = "between_launches"
                self._pass(self._now, self._phase)
        self._phase, self._report.command = "startup", event.command
        self._report.replicas, self._report.replica_size = event.replicas, event.replica_size
        self._outcome = self._exit_code = self._saved_at = self._report.power_ceiling_watts = None
        self._starts.clear()
        self._homes.clear()
        self._report.launches += 1

    def _begin(self, event: events.Began) -> None:
        self._first = "rollback" if event.rollback else "startup"
        if event.rollback:
            self._roll_back(event)
        self._pass(self._now, self._first)
        if self._outcome and not event.rollback:  # the script's next job
            self._history, self._generating = ProductiveTime(), ProductiveTime()
            self._outcome = None
        self._move_to(event.step)
        self._blame.returning(event.replicas)
        self._phase = "under_way"

    def _roll_back(self, event: events.Began) -> None:
        self._report.rollbacks += 1
        self._report.skipped_steps += event.skipped
        text = f"rolled back to step {event.step}"
        if event.skipped:
            text += f", and skipped the data of {counted(event.skipped, 'step')}"
        if event.reason == "asked":
            self._blame.forget_fresh()
        elif event.reason:  # it may follow some commits after the replica was lost
            self._blame.single_out(event.reason)
        if not self._blame.troubled:
            self._interrupt(event.reason or "rollback", text, self._now)
        self._blame.roll_back(event.lost_steps)

    def _move_to(self, step: int) -> None:
        steps, seconds = self._history.move_to(step)
        self._report.generating_seconds -= self._generating.move_to(step)[1]
        self._report.lost_steps += steps
        self._parts["productive"] -= seconds
        self._parts["lost_work"] += seconds
        self._blame.charge_fresh(seconds)

    def _lose(self, event: events.ReplicaLost) -> None:
        cause, in_loop = event.cause, self._phase == "under_way"
        if not in_loop:
            self._pass(self._now, self._phase)  # the time so far is not this loss's doing
        elif event.member:
            # Faults that go unnoticed together hold the job up once.
            since = max(self._now - cause.unnoticed, self._noticed_at, self._booked)
            if since < self._now:
                self._unnoticed += self._now - since
                self._noticed_at = self._now
        start = self._starts.pop(event.life, None)
        slots, building = (start.slots, start.building) if start else ([], "")
        rank = 0 if len(slots) == 1 else cause.rank  # the protocol knows no slots
        loss = Interruption(
            self._now - self._report.started,
            event.step,
            cause.kind,
            cause.text[:_LONGEST_TEXT],
            event.replica,
            cause.rank,
            cause.slot or (slots[rank] if rank is not None and rank < len(slots) else None),
            cause.injected,
            building=building or None,
            log=f"workers/replica{event.replica}-life{event.life}-rank{rank or 0}.log",
        )
        if building and cause.kind not in events.PLANNED_CAUSES:
            self._struck[building] += 1
        self._blame.interrupt(loss, holds_up_step=event.member or not in_loop)

    def _interrupt(self, cause: str, text: str, when: float) -> None:
        step = self._history.step + 1
        self._blame.interrupt(Interruption(when - self._report.started, step, cause, text))

    def _advance(self, until: float) -> float:
        seconds, self._booked = until - self._booked, until
        if self._phase != "between_launches":
            self._slot_seconds += seconds * self._report.replicas * self._report.replica_size
        return seconds

    def _pass(self, until: float, in_loop: Part) -> None:
        """Book time in which no step committed: to the phase, or in the loop to ``in_loop``."""
        seconds = self._advance(until)
        self._parts["detection"] += self._unnoticed
        part = in_loop if self._phase == "under_way" else self._phase
        self._parts[part] += max(seconds - self._unnoticed, 0.0)
        self._blame.charge_fresh(seconds)
        self._unnoticed, self._waiting_since = 0.0, None

    def _commit(self, step: events.Committed, expected: float | None) -> None:
        if step.step <= self._history.step:  # a crash tore the line that began this branch
            self._move_to(step.step - 1)
        self._phase = "under_way"
        seconds = self._advance(self._now)
        seconds -= (generating := min(step.generating, seconds))
        taken: dict[Part, float] = {}
        for part, overhead in overheads(step).items():
            taken[part] = min(overhead, seconds)
            seconds -= taken[part]
            self._parts[part] += taken[part]
        self._held_by_saves += taken["checkpoint"]
        self._blame.charge_fresh(taken["redone"])
        self._blame.charge_absent(taken["short_handed"])
        if expected is None:
            self._step.add(seconds + generating + taken["waiting"])
            self._refundable = 0.0
        else:
            seconds -= self._book_delay(step, seconds - expected)
        self._parts["productive"] += seconds + generating
        self._history.extend(step.step, seconds + generating)
        self._generating.extend(step.step, generating)
        self._report.generating_seconds += generating
        self._report.commits += 1
        self._report.crossed_bytes += step.crossed
        self._report.retried_steps += min(step.retries, 1)
        self._first, self._unnoticed, self._waiting_since = None, 0.0, None
        full_strength = step.replicas >= self._report.replicas
        self._blame.commit(self._now - self._report.started, full_strength=full_strength)

    def _book_delay(self, step: events.Committed, delay: float) -> float:
        """Share out what a disturbed step took over its undisturbed time; returns the sum."""
        retried = step.retries > 0 or (self._blame.troubled and self._first is None)
        if not (retried or step.joiners or self._first):
            # Fast steps offset slow ones, or noise alone would add up to a cost.
            delay = max(delay, -self._refundable)
            self._refundable += delay
            self._parts["short_handed"] += delay
            self._blame.charge_absent(delay)
            return delay
        delay = max(delay, 0.0)
        detection = min(self._unnoticed, delay)
        waited = 0.0 if self._waiting_since is None else self._now - self._waiting_since
        waited = min(waited, delay - detection)
        rest = delay - detection - waited
        part: Part = self._first or ("retry" if retried else "healing")
        self._parts["detection"] += detection
        self._parts["short_handed"] += waited
        self._parts[part] += rest
        self._blame.charge_absent(waited)
        if part == "healing":
            self._blame.charge_returning(rest)
        else:
            self._blame.charge_fresh(detection + rest)
        if part == "retry":
            self._stall.add(detection + rest)
        return delay

    def close(self, now: float | None = None) -> RunReport:
        """``now`` is the time, if the run is live."""
        for ready, expected in self._pace.flush():
            self._enter(ready, expected)
        state = run_state(now is not None, self._outcome, self._exit_code)
        if now is not None and state == "live" and self._report.started:
            self._now = max(self._now, now)
        self._pass(self._now, "under_way" if state == "live" else "lost_work")
        self._blame.settle()
        parts = {part: max(seconds, 0.0) for part, seconds in self._parts.items()}
        wall = sum(parts.values())
        count = sum(total.count for total in self._blame.causes.values())
        report, slot_hours = self._report, self._slot_seconds / 3600
        housed = Counter(self._homes.values())
        return replace(
            report,
            state=state,
            goodput=parts["productive"] / wall if wall else 0.0,
            wall_seconds=wall,
            parts=parts,
            generating_seconds=max(report.generating_seconds, 0.0),
            ended=self._now,
            step=self._history.step,
            undisturbed_steps=self._step.count,
            slot_hours=slot_hours,
            mtbi_slot_hours=slot_hours / count if count else None,
            costs=Costs(
                step_seconds=self._step.value,
                stall_seconds=self._stall.value,
                rejoin_seconds=self._blame.rejoin.value,
                rollback_seconds=Mean(parts["rollback"], report.rollbacks).value,
                checkpoint_stall_seconds=Mean(self._held_by_saves, report.checkpoints).value,
                checkpoint_interval_seconds=self._interval.value,
                startup_seconds=Mean(parts["startup"], report.launches).value,
            ),
            causes=dict(self._blame.causes),
            interruptions_omitted=count - len(self._blame.interruptions),
            interruptions=list(self._blame.interruptions),
            buildings={
                name: BuildingTotal(housed[name], self._struck[name])
                for name in sorted(housed | self._struck, key=natural)
            },
        )
