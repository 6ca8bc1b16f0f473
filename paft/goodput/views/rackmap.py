"""A run's status on the terminal: the step, the replicas and a map of the racks."""

import time
from collections import Counter

from rich.filesize import decimal
from rich.text import Text

from paft.events import SlotState
from paft.goodput.status import PowerStatus, RackStatus, ReplicaStatus, RunStatus
from paft.power.ceiling import name_watts
from paft.text import counted, duration, name_slots, printable

_GLYPHS: dict[SlotState, tuple[str, str]] = {
    "active": ("#", "green"),
    "spare": ("o", "cyan"),
    "reserve": (".", "dim"),
    "quarantined": ("Q", "bold yellow"),
    "retired": ("X", "bold red"),
    "drained": ("D", "bold magenta"),
    "away": ("-", "red"),
}
_SOUND = ("active", "spare", "reserve")
_COLOURS = {"training": "green", "starting": "yellow", "down": "red", "ended": "dim"}
_MOST_ROWS = 16  # of replicas, and of racks; beyond that, those in trouble go first


def draw_status(status: RunStatus) -> Text:
    """Draw the status as ``Text``, so that rich reads no markup in what workers wrote."""
    recent = [
        Text.assemble((time.strftime("%H:%M:%S  ", time.localtime(line.time)), "dim"), line.text)
        for line in status.recent
    ]
    homes = {slot: building.name for building in status.buildings for slot in building.slots}
    places = _buildings(status), _racks(status.racks, homes)
    head = [_headline(status), *_power(status.power)]
    blocks = [head, _replicas(status.replicas), *places, recent]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def _headline(status: RunStatus) -> Text:
    facts = []
    if status.step_seconds is not None and status.seconds_since_commit is not None:
        ago = duration(status.seconds_since_commit)
        facts.append(f"last step {duration(status.step_seconds)}, {ago} ago")
    if status.checkpoint_step is not None:
        facts.append(f"checkpoint at step {status.checkpoint_step:,}")
    if (status.steps_at_risk or 1) > (status.host_steps_at_risk or 1):
        facts.append(f"a rollback would repeat up to {status.steps_at_risk:,} steps")
    if status.host_steps_at_risk:
        facts.append(f"a lost host would cost up to {counted(status.host_steps_at_risk, 'step')}")
    if status.waiting_for is not None:
        facts.append(f"waiting for {counted(status.waiting_for, 'replica')}")
    head = f"{status.state}, at step {status.step:,}"
    return Text.assemble((head, "bold"), *(f"; {fact}" for fact in facts))


def _power(power: PowerStatus | None) -> list[Text]:
    if not power:
        return []
    ceiling = "off" if power.ceiling_watts is None else name_watts(power.ceiling_watts)
    limit, draw, rated = map(name_watts, (power.limit_watts, power.draw_watts, power.rated_watts))
    text = f"power ceiling {ceiling}; limits {limit} of {rated} rated; drawing {draw}"
    return [Text(f"{text} (modelled)" if power.modelled else text)]


def _replicas(replicas: list[ReplicaStatus]) -> list[Text]:
    if not replicas:
        return []
    states = Counter(replica.state for replica in replicas)
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    lines = [Text(f"{counted(len(replicas), 'replica')}: {counts}")]
    shown = sorted(replicas, key=lambda replica: replica.state == "training")[:_MOST_ROWS]
    for replica in sorted(shown, key=lambda replica: replica.replica):
        restarts = f"; {counted(replica.restarts, 'restart')}" if replica.restarts else ""
        home = f" in building {replica.building}" if replica.building else ""
        lines.append(
            Text.assemble(
                f"{replica.replica:>6}  ",
                (f"{replica.state:<10}", _COLOURS[replica.state]),
                printable(name_slots(replica.slots) + home) + restarts,
            )
        )
    return lines + _rest(len(replicas) - len(shown))


def _buildings(status: RunStatus) -> list[Text]:
    if not status.buildings:
        return []
    last, whole = map(decimal, (status.step_crossed_bytes, status.crossed_bytes))
    count = counted(len(status.buildings), "building")
    lines = [Text(f"{count}: {last} crossed in the last step, {whole} in this launch")]
    shown = sorted(status.buildings, key=lambda each: each.training == len(each.replicas))
    shown = shown[:_MOST_ROWS]
    for building in (each for each in status.buildings if each in shown):
        training = f"{building.training} of {counted(len(building.replicas), 'replica')} training"
        lines.append(
            Text(printable(f"{building.name:>6}  {training}; {name_slots(building.slots)}"))
        )
    return lines + _rest(len(status.buildings) - len(shown))


def _racks(racks: list[RackStatus], homes: dict[str, str]) -> list[Text]:
    """``homes`` are the slots' buildings. A log without their names has the racks' numbers."""

    def home(rack: RackStatus) -> str:
        names = (homes.get(slot.slot) if homes else str(rack.building) for slot in rack.slots)
        return ", ".join(dict.fromkeys(filter(None, names))) or "unknown"

    if not racks:
        return []
    states = Counter(slot.state for rack in racks for slot in rack.slots)
    legend = Text(", ").join(
        Text.assemble(f"{states[state]:,} {state} ", glyph)
        for state, glyph in _GLYPHS.items()
        if states[state]
    )
    lines = [Text.assemble(f"{counted(len(racks), 'rack')}: ", legend)]
    shown = sorted(racks, key=lambda rack: all(slot.state in _SOUND for slot in rack.slots))
    shown = shown[:_MOST_ROWS]
    building = None if len(set(map(home, racks))) > 1 else home(racks[0])
    for rack in sorted(shown, key=lambda rack: rack.rack):
        if home(rack) != building:
            building = home(rack)
            lines.append(Text(printable(f"  building {building}")))
        glyphs = (_GLYPHS[slot.state] for slot in rack.slots)
        lines.append(Text.assemble(f"{rack.rack:>6}  ", *glyphs))
    return lines + _rest(len(racks) - len(shown))


def _rest(count: int) -> list[Text]:
    return [Text(f"        and {count:,} more; --json lists all", "dim")] if count else []
