"""The grammar of ``--inject``: ``KIND[:key=value,...]``, such as ``kill:replica=1,step=20``."""

import math
import re
from collections.abc import Callable
from typing import get_args

import msgspec

from paft.fleet.fault import Fault
from paft.fleet.worker import Phase


class FaultError(ValueError):
    """Text that is not a fault. The message is for the user."""


def _count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise ValueError(f"a whole number from {least} up")
    return int(text)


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


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) *(ms|s|m|h|)", text)):
        raise ValueError("a time such as 5s, 200ms or 2m")
    return float(match[1]) * {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}[match[2]]


def _period(text: str) -> float:
    if not (seconds := _seconds(text)):
        raise ValueError("a time above zero")
    return seconds


def _rate(text: str) -> float:
    try:
        rate = float(text)
    except ValueError:
        rate = math.nan
    if not 0 < rate < math.inf:
        raise ValueError("a number of faults a second, above zero")
    return rate


_VALUES: dict[str, Callable[[str], object]] = {
    "replica": _replica,
    "rank": _count,
    "peer": _count,
    "slot": _place,
    "host": _place,
    "rack": _count,
    "step": lambda text: _count(text, least=1),
    "phase": _phase,
    "at": _seconds,
    "every": _period,
    "rate": _rate,
    "times": lambda text: _count(text, least=1),
    "seed": _count,
    "for": _period,
    "by": _period,
    "dir": str,
}
_WHEN = ("step", "at", "every", "rate")
_ALWAYS = (*_WHEN, "phase", "times", "seed")
_RANK = ("replica", "rank")
_KEYS: dict[str, tuple[str, ...]] = {
    "kill": (*_RANK, "coordinator", "writer"),
    "freeze": (*_RANK, "coordinator", "writer", "for"),
    "fail": (*_RANK, "slot", "host", "rack", "for"),
    "hang": _RANK,
    "gil": (*_RANK, "for"),
    "raise": _RANK,
    "flip": _RANK,
    "slow": (*_RANK, "by"),
    "poison": (),
    "preempt": (),
    "wipe": (),
    "damage": ("dir",),
    "away": ("dir", "for"),
    "cut": ("replica", "peer"),
}
_NEEDS = {"poison": ("step",), "damage": ("dir",), "away": ("dir", "for")}
_DEFAULTS: dict[str, dict[str, object]] = {"gil": {"for": 10.0}, "slow": {"by": 0.1}}
_TARGETS = ("coordinator", "writer")
_EXCLUSIVE = (_WHEN, ("replica", "slot", "host", "rack", "coordinator"), _TARGETS)


def parse(text: str) -> Fault:
    """The fault that the text describes, or ``FaultError``."""
    kind, _, rest = text.partition(":")
    kind = kind.strip().lower()
    try:
        if kind not in _KEYS:
            raise ValueError(f"unknown kind {kind!r}; choose one of {', '.join(_KEYS)}")
        values = _read(kind, rest)
        _check(kind, values)
    except ValueError as error:
        raise FaultError(f"--inject {text!r}: {error}.") from None
    values = _DEFAULTS.get(kind, {}) | values
    target = next((word for word in _TARGETS if word in values), "worker")
    fields = {"text": text, "kind": kind, "target": target, "duration": values.get("for")}
    return msgspec.convert(values | fields, Fault)


def _read(kind: str, rest: str) -> dict[str, object]:
    values: dict[str, object] = {}
    allowed = _KEYS[kind] + _ALWAYS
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
                values[key] = _VALUES[key](value)
            except ValueError as error:
                raise ValueError(f"{key} must be {error}, not {value!r}") from None
    return values


def _check(kind: str, values: dict[str, object]) -> None:
    for group in _EXCLUSIVE:
        if len(given := [key for key in group if key in values]) > 1:
            raise ValueError(f"{' and '.join(given)} do not go together; give one of them")
    for key in _NEEDS.get(kind, ()):
        if key not in values:
            raise ValueError(f"{kind} needs {key}=...")
    if values.keys().isdisjoint((*_WHEN, "phase")):
        raise ValueError("say when, with step=, phase=, at=, every= or rate=")
    if "times" in values and values.keys().isdisjoint(("every", "rate")):
        raise ValueError("times bounds every= or rate=; give one of them")
