"""The kinds of fault, and the grammar of ``--inject``, such as ``kill:replica=1,step=20``.

A new kind is a row in ``KINDS`` and a case in ``effects.py``.
"""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from os.path import expanduser
from typing import Annotated, Literal, get_args

import msgspec

from paft.errors import UserError
from paft.text import seconds_in

Phase = Literal[
    "restore",  # about to load a snapshot or checkpoint; its step is 0
    "heal",  # a joiner has received its first piece; the step is the one that it joins
    "donate",  # a donor has begun to send
    "forward",  # the step's first batch is about to be yielded
    "backward",  # a gradient has been computed
    "reduce",  # local work is done
    "vote",  # the sum is held and the vote not yet sent
    "commit",  # the vote is sent and the outcome not yet heard
    "optimizer",  # the step is committed and the inner loop is ending
    "checkpoint",  # the step's state has been handed to the checkpointer
    "end",  # the loop is over; the step is the last one
]


class Failpoint(msgspec.Struct, frozen=True, tag=True):
    """Where a worker stops to ask its launcher for a fault. Once armed, in later steps too."""

    step: int
    phase: Phase


class Flaw(msgspec.Struct, frozen=True):
    """How a slot computes wrongly."""

    size: str  # "bit", or a factor, which may be one that JSON has no number for
    chance: float  # that a backward pass errs
    seed: str


Actor = Literal[
    "worker",  # the victim itself, at a failpoint
    "launcher",  # the victim's
    "supervisor",  # in paft/fleet/injection.py
    "first launcher",  # the one that runs the coordinator; there is no victim
    "every launcher",  # likewise
]


class Kind(msgspec.Struct, frozen=True):
    actor: Actor  # who carries it out
    keys: tuple[str, ...] = ()  # those that it takes, beside the ones that say when
    needs: tuple[str, ...] = ()
    defaults: dict[str, object] = {}
    phase: Phase = "forward"  # of its failpoint, unless one is given
    ends_life: Literal["never", "at once", "once noticed"] = "never"
    persists: bool = False  # it fires on every replica, and on every try
    effect: str = ""  # another kind's, if a worker's effect is not its own


_RANK = ("replica", "rank")
_TARGETS = ("coordinator", "writer")
KINDS = {
    "kill": Kind("launcher", (*_RANK, *_TARGETS), ends_life="at once"),
    "freeze": Kind("launcher", (*_RANK, *_TARGETS, "for"), ends_life="once noticed"),
    "fail": Kind("supervisor", (*_RANK, "slot", "host", "rack", "building", "for")),
    "hang": Kind("worker", _RANK, ends_life="once noticed"),
    "gil": Kind("worker", (*_RANK, "for"), defaults={"for": 10.0}),
    "raise": Kind("worker", _RANK, ends_life="once noticed"),
    "flip": Kind("worker", _RANK, phase="optimizer", ends_life="once noticed"),
    "slow": Kind("worker", (*_RANK, "by"), defaults={"by": 0.1}),
    "miscompute": Kind(
        "worker", (*_RANK, "slot", "size", "chance"), defaults={"size": "1e6", "chance": 1.0}
    ),
    "poison": Kind(
        "worker", needs=("step",), ends_life="once noticed", persists=True, effect="raise"
    ),
    "preempt": Kind("first launcher"),
    "wipe": Kind("every launcher"),
    "damage": Kind("first launcher", ("dir",), needs=("dir",)),
    "away": Kind("first launcher", ("dir", "for"), needs=("dir", "for")),
    "cut": Kind("supervisor", ("replica", "peer")),
}


def _count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise ValueError(f"a whole number from {least} up")
    return int(text)


def _positive(text: str) -> int:
    return _count(text, least=1)


def _replica(text: str) -> int | str:
    if text.lower() in ("all", "leader"):
        return text.lower()
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("a replica's number, all or leader")
    return int(text)


def _place(text: str) -> str:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise ValueError("a rack and a number in it, such as 0/3")
    return f"{int(match[1])}/{int(match[2])}"


def _phase(text: str) -> str:
    if text.lower() not in get_args(Phase):
        raise ValueError(f"one of {', '.join(get_args(Phase))}")
    return text.lower()


def _period(text: str) -> float:
    if not (seconds := seconds_in(text)):
        raise ValueError("a time above zero")
    return seconds


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < (rate := float(text)) < math.inf:
            return rate
    raise ValueError("a number of faults a second, above zero")


def _size(text: str) -> str:
    with suppress(ValueError):
        if text.lower() == "bit" or float(text) != 1:
            return text.lower()
    raise ValueError("a factor other than 1, such as 1e6, or nan, inf or bit")


def _chance(text: str) -> float:
    with suppress(ValueError):
        if 0 < (chance := float(text)) <= 1:
            return chance
    raise ValueError("above 0 and at most 1, such as 0.1 for one microbatch in ten")


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to break, and when. A field with a reader is a key of the grammar.

    *When* is one of ``step``, ``at``, ``every`` and ``rate``; a ``phase`` may go with any of
    them or stand alone. A victim that is not named is drawn at random from ``seed``.
    """

    text: str  # as it was typed
    kind: str  # one of KINDS
    target: Literal["worker", "coordinator", "writer"] = "worker"
    replica: Annotated[int | Literal["all", "leader"] | None, _replica] = None
    rank: Annotated[int | None, _count] = None
    peer: Annotated[int | None, _count] = None  # the replica at the other end of a cut link
    slot: Annotated[str | None, _place] = None  # "rack/position"
    host: Annotated[str | None, _place] = None  # "rack/tray"
    rack: Annotated[int | None, _count] = None
    step: Annotated[int | None, _positive] = None
    phase: Annotated[Phase | None, _phase] = None
    at: Annotated[float | None, seconds_in] = None  # into the run
    every: Annotated[float | None, _period] = None
    rate: Annotated[float | None, _rate] = None  # mean faults a second, at random times
    times: Annotated[int | None, _positive] = None  # the most that ``every`` or ``rate`` makes
    seed: Annotated[int, _count] = 0
    duration: Annotated[float | None, _period] = None  # ``for=``; None is for good
    by: Annotated[float | None, _period] = None
    dir: Annotated[str | None, expanduser] = None
    building: Annotated[str | None, str] = None
    size: Annotated[str | None, _size] = None
    chance: Annotated[float | None, _chance] = None

    @property
    def place(self) -> str | None:
        rack = None if self.rack is None else str(self.rack)
        return self.slot or self.host or self.building or rack

    @property
    def needs_victim(self) -> bool:
        aimed = KINDS[self.kind].actor not in ("first launcher", "every launcher")
        return aimed and self.target == "worker" and not self.place

    @property
    def failpoint(self) -> Failpoint | None:
        """The failpoint at which it fires, or None if it fires by the clock."""
        kind = KINDS[self.kind]
        if self.step is None and self.phase is None and kind.actor != "worker":
            return None
        return Failpoint(0 if self.phase == "restore" else self.step or 0, self.phase or kind.phase)


_READERS: dict[str, Callable[[str], object]] = {
    "for" if name == "duration" else name: hint.__metadata__[0]
    for name, hint in Fault.__annotations__.items()
    if hasattr(hint, "__metadata__")
}
_WHEN = ("step", "at", "every", "rate")
_ALWAYS = (*_WHEN, "phase", "times", "seed")
_EXCLUSIVE = (_WHEN, ("replica", "slot", "host", "rack", "building", "coordinator"), _TARGETS)


def parse(text: str) -> Fault:
    """The fault that the text describes, or ``UserError``."""
    kind, _, rest = text.partition(":")
    kind = kind.strip().lower()
    try:
        if kind not in KINDS:
            raise ValueError(f"unknown kind {kind!r}; choose one of {', '.join(KINDS)}")
        values = _read(kind, rest)
        _check(kind, values)
    except ValueError as error:
        raise UserError(f"--inject {text!r}: {error}.") from None
    values = KINDS[kind].defaults | values
    target = next((word for word in _TARGETS if word in values), "worker")
    fields = {"text": text, "kind": kind, "target": target, "duration": values.get("for")}
    return msgspec.convert(values | fields, Fault)


def _read(kind: str, rest: str) -> dict[str, object]:
    values: dict[str, object] = {}
    allowed = KINDS[kind].keys + _ALWAYS
    for item in filter(str.strip, rest.split(",")):
        key, equals, value = (piece.strip() for piece in item.partition("="))
        key = key.lower()
        if key not in allowed:
            raise ValueError(f"{kind} has no {key!r}; it takes {', '.join(allowed)}")
        if key in values:
            raise ValueError(f"{key} is given twice; use one --inject for each fault")
        if key in _TARGETS:
            if equals:
                raise ValueError(f"{key} takes no value; write {kind}:{key},step=5")
            values[key] = True
        elif not value:
            raise ValueError(f"{key} needs a value, as in {key}=...")
        else:
            try:
                values[key] = _READERS[key](value)
            except ValueError as error:
                raise ValueError(f"{key} must be {error}, not {value!r}") from None
    return values


def _check(kind: str, values: dict[str, object]) -> None:
    for group in _EXCLUSIVE:
        if len(given := [key for key in group if key in values]) > 1:
            raise ValueError(f"{' and '.join(given)} do not go together; give one of them")
    for key in KINDS[kind].needs:
        if key not in values:
            raise ValueError(f"{kind} needs {key}=...")
    if values.keys().isdisjoint((*_WHEN, "phase")):
        raise ValueError("say when, with step=, phase=, at=, every= or rate=")
    if "times" in values and values.keys().isdisjoint(("every", "rate")):
        raise ValueError("times bounds every= or rate=; give one of them")
