"""How a run stands now. ``paft status --json`` prints these records."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

import msgspec

from paft import events
from paft.control.store.interface import Store
from paft.goodput.log import ReplicaState, ReplicaStates, natural, run_state
from paft.goodput.summary import RunState
from paft.goodput.views.lines import describe

_RECENT = 8  # lines
_REFRESH_SECONDS = 1.0


class ReplicaStatus(msgspec.Struct, frozen=True):
    replica: int
    state: ReplicaState
    restarts: int
    slots: list[str]
    building: str | None = None


class SlotStatus(msgspec.Struct, frozen=True):
    slot: str
    state: events.SlotState
    host: str | None
    replica: int | None
    reason: str


class RackStatus(msgspec.Struct, frozen=True):
    rack: int
    building: int
    slots: list[SlotStatus]


class BuildingStatus(msgspec.Struct, frozen=True):
    name: str
    replicas: list[int]  # those that last started there
    training: int  # how many of them
    slots: list[str]


class PowerStatus(msgspec.Struct, frozen=True):
    ceiling_watts: float | None
    limit_watts: float  # the sum of the devices' limits
    draw_watts: float
    rated_watts: float
    modelled: bool


class Line(msgspec.Struct, frozen=True):
    time: float
    text: str


class RunStatus(msgspec.Struct, frozen=True):
    state: RunState
    step: int
    step_seconds: float | None  # what the last step took
    seconds_since_commit: float | None
    checkpoint_step: int | None  # the newest that this launch stored
    waiting_for: int | None  # the replicas needed, while the job has too few
    replicas: list[ReplicaStatus]
    racks: list[RackStatus]
    recent: list[Line]
    buildings: list[BuildingStatus] = []
    crossed_bytes: int = 0  # from one building to another, in this launch
    step_crossed_bytes: int = 0  # in its last step
    power: PowerStatus | None = None
    steps_at_risk: int | None = None  # in any rollback, if snapshots are spaced out or copied
    host_steps_at_risk: int | None = None  # if a host is lost, and no second replica carries on


class StatusReader:
    """The state of the newest launch, kept up from its log. Each event is read once."""

    def __init__(self, store: Store) -> None:
        self._store, self._tail = store, store.tail()
        self.states = ReplicaStates()
        self.slots: dict[str, events.SlotChanged] = {}
        self._recent: deque[Line] = deque(maxlen=_RECENT)
        self._step = 0
        self._reset()

    def _reset(self) -> None:
        self.slots.clear()
        self._commit: events.Committed | None = None
        self._crossed = 0
        self.power: PowerStatus | None = None
        self._checkpoint: int | None = None
        self._at_risk: dict[str, int] = {}  # by what is lost
        self._waiting_for: int | None = None
        self._outcome: events.Outcome | None = None
        self._exit_code: int | None = None

    def read(self) -> Iterator[events.Event]:
        """Take in the events that are new, and pass them on."""
        for event in self._tail.read():
            self._add(event)
            yield event

    def _add(self, event: events.Event) -> None:
        if isinstance(event, events.Committed):
            self._step, self._commit, self._waiting_for = event.step, event, None
            self._crossed += event.crossed
            return
        self.states.add(event)
        if line := describe(event):
            self._recent.append(Line(event.time, line))
        match event:
            case events.RunStarted():
                self._reset()
            case events.SlotChanged() if self._outcome is None and self._exit_code is None:
                self.slots[event.slot] = event  # after the end, every slot is just given up
            case events.Began():
                self._step, self._waiting_for, self._outcome = event.step, None, None
                if (self._checkpoint or 0) > event.step:
                    self._checkpoint = None  # it is of a history that the job has left
            case events.AtRisk():
                self._at_risk[event.lost] = event.steps
            case events.Waiting():
                self._waiting_for = event.needed
            case events.Saving(kind="durable"):
                self._checkpoint = event.step
            case events.Power(ceiling, limit, draw, rated, modelled):
                self.power = PowerStatus(ceiling, limit, draw, rated, modelled)
            case events.Finished():
                self._outcome = event.outcome
            case events.RunEnded():
                self._exit_code = event.exit_code

    def watch(self) -> Iterator[RunStatus]:
        """Look again and again, until the run ends."""
        while (look := self.look()).state == "live":
            yield look
            time.sleep(_REFRESH_SECONDS)
        yield look

    def look(self) -> RunStatus:
        live = self._store.is_live()
        for event in self._tail.read():
            self._add(event)
        state, now = run_state(live, self._outcome, self._exit_code), time.time()
        live = state == "live"
        replicas = [
            ReplicaStatus(n, r.state if live else "ended", r.restarts, r.slots, r.building or None)
            for n, r in sorted(self.states.replicas.items())
        ]
        return RunStatus(
            state=state,
            step=self._step,
            step_seconds=self._commit.seconds if self._commit else None,
            seconds_since_commit=max(now - self._commit.time, 0.0) if self._commit else None,
            checkpoint_step=self._checkpoint,
            steps_at_risk=max(self._at_risk.values(), default=0) or None,
            host_steps_at_risk=self._at_risk.get("host") or None,
            waiting_for=self._waiting_for if live else None,
            replicas=replicas,
            racks=self._racks(),
            recent=list(self._recent),
            buildings=self._buildings(replicas),
            crossed_bytes=self._crossed,
            step_crossed_bytes=self._commit.crossed if self._commit else 0,
            power=self.power,
        )

    def _buildings(self, replicas: list[ReplicaStatus]) -> list[BuildingStatus]:
        slots: defaultdict[str, list[str]] = defaultdict(list)
        for slot in self._ordered():
            slots[slot.building_name].append(slot.slot)
        found = []
        for name in sorted(filter(None, slots), key=natural):
            own = [each for each in replicas if each.building == name]
            training = sum(each.state == "training" for each in own)
            found.append(BuildingStatus(name, [r.replica for r in own], training, slots[name]))
        return found

    def _ordered(self) -> list[events.SlotChanged]:
        return sorted(self.slots.values(), key=lambda each: (each.rack, natural(each.slot)))

    def _racks(self) -> list[RackStatus]:
        return [
            RackStatus(
                rack,
                building,
                [SlotStatus(s.slot, s.state, s.host, s.replica, s.reason) for s in slots],
            )
            for (rack, building), slots in groupby(self._ordered(), lambda s: (s.rack, s.building))
        ]
