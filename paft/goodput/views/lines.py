"""The line that an event gets on the terminal."""

from paft import events
from paft.text import counted, duration, name_replicas, name_slots, plural, printable, shortened

_LONGEST_CAUSE = 300  # characters; the log keeps the whole text
_SOURCES = {
    "scratch": "the initial state",
    "memory": "host memory",
    "storage": "storage",
    "resume_from": "resume_from",
}
_REASONS = {"": "", "asked": ", as asked", "miscomputed": ", to undo wrong gradients"}


def describe(event: events.Event) -> str | None:
    """One line that is safe to print, or None for what is routine."""
    line = _line(event)
    return printable(line) if line else None


def _cause(cause: events.Cause) -> str:
    """Describe a cause, as in ``rank 0 on slot 0/1: SIGKILL``."""
    where = [f"rank {cause.rank}"] if cause.rank is not None else []
    where += [f"slot {cause.slot}"] if cause.slot is not None else []
    text = shortened(cause.text.strip() or cause.kind, _LONGEST_CAUSE)
    return f"{' on '.join(where)}: {text}" if where else text


def _line(event: events.Event) -> str | None:
    match event:
        case events.RunStarted():
            platform = f" on {event.platform}" if event.platform else ""
            return f"starting {name_replicas(event.replicas, event.replica_size)}{platform}"
        case events.CoordinatorStarted(restarted=True):
            return f"the coordinator restarted (epoch {event.epoch})"
        case events.SlotChanged() if event.reason:
            state = {"spare": "a spare", "reserve": "in reserve"}.get(event.state, event.state)
            return f"slot {event.slot} is {state} ({event.reason})"
        case events.ReplicaStarted(restart=True):
            home = f" in building {event.building}" if event.building else ""
            return f"replica {event.replica} restarts on {name_slots(event.slots)}{home}"
        case events.Began():
            return _began(event)
        case events.ReplicaLost():
            verb = "left" if event.cause.kind in events.PLANNED_CAUSES else "lost"
            return f"{_at(event.step)}replica {event.replica} {verb} ({_cause(event.cause)})"
        case events.Retried():
            replicas = counted(event.replicas, "replica")
            return f"{_at(event.step)}retried on {replicas} in {duration(event.seconds)}"
        case events.Healed() if event.step:  # at step 0, all take one initial state
            return (
                f"{_at(event.step)}replica {event.replica} healed from {_donors(event.donors)} "
                f"in {duration(event.seconds)}"
            )
        case events.Waiting():
            return (
                f"{_at(event.step)}waiting with {counted(event.replicas, 'replica')}; "
                f"the job needs {event.needed} (--min-replicas, or the least of --hosts)"
            )
        case events.Slow():
            return (
                f"{_at(event.step)}replica {event.replica} is slow "
                f"({event.ratio:.1f} times its peers' time for a microbatch)"
            )
        case events.AtRisk(text=text) if text:
            return text
        case events.AtRisk(lost="replicas") if event.seconds >= 1:
            spacing = "in every step" if event.steps == 1 else "spaced out, as each delays a step"
            cost = "1 step" if event.steps == 1 else f"{event.steps:,} steps"
            return f"{_at(event.step)}snapshots are {spacing}; a rollback would repeat up to {cost}"
        case events.Saving():
            return _saving(event)
        case events.Injected():
            return f"injected: {event.text}"
        case events.Note():
            return event.text
        case events.Finished():
            return _at(event.step) + ("finished" if event.outcome == "done" else event.outcome)
        case events.RunEnded() if event.exit_code or event.text:
            return event.text or f"the run ended with exit code {event.exit_code}"
    return None


def _at(step: int) -> str:
    return f"step {step}: " if step else ""


def _donors(donors: list[int]) -> str:
    if not 0 < len(donors) <= 4:
        return counted(len(donors), "replica")
    return f"{plural(len(donors), 'replica')} {', '.join(map(str, donors))}"


def _began(event: events.Began) -> str | None:
    source = _SOURCES.get(event.source, event.source)
    if event.rollback:
        target = "the start" if event.source == "scratch" else f"step {event.step} from {source}"
        lost = counted(event.lost_steps, "step")
        skipped = f"; skipping the data of {counted(event.skipped, 'step')}"
        line = f"rolled back to {target}{_REASONS[event.reason]}; {lost} lost"
        return line + skipped if event.skipped else line
    return None if event.source == "scratch" else f"resumed at step {event.step} from {source}"


def _saving(event: events.Saving) -> str | None:
    if event.kind == "durable":
        size = f"{event.nbytes / 1e6:,.1f} MB in " if event.nbytes > 50_000 else ""
        return f"{_at(event.step)}checkpoint durable ({size}{duration(event.seconds)})"
    return f"{_at(event.step)}checkpoint {event.kind}" + (f" ({event.text})" if event.text else "")
