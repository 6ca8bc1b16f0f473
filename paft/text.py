"""Durations, counts, slots and workers' text, as people read them."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_TIME = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]*)?|\.[0-9]+) *({'|'.join(_UNITS)}|)")


def printable(text: str) -> str:
    """Put the text on one line, and spell out what a terminal would obey, as in ``\\x1b``."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    """Spell out control characters in a traceback or a log, but keep its lines and tabs."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def encodable(text: str) -> str:
    """Spell out surrogates, which a file's name may hold and no message can carry."""
    return text.encode(errors="backslashreplace").decode()


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "..."


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{round(seconds * 1000, 0 if seconds >= 0.00995 else 1):g} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, rest = divmod(minutes, 60)
    return f"{hours} h {rest} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def seconds_in(text: str) -> float:
    """Read a time such as ``30``, ``30s`` or ``5m``."""
    if not (match := _TIME.fullmatch(text.strip())):
        raise ValueError("a time such as 5s, 200ms or 2m")
    return float(match[1]) * _UNITS.get(match[2], 1)


def plural(count: int, noun: str) -> str:
    return noun if count == 1 else f"{noun}s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(count, noun)}"


def name_replicas(count: int, size: int) -> str:
    return counted(count, "replica") + (f" of {size} ranks" if size > 1 else "")


def name_slots(slots: list[str]) -> str:
    if not slots:
        return "no slots"
    if len(slots) <= 4:
        return f"{plural(len(slots), 'slot')} {', '.join(slots)}"
    racks = sorted({slot.partition("/")[0] for slot in slots}, key=lambda rack: (len(rack), rack))
    return f"{len(slots)} slots of {plural(len(racks), 'rack')} {', '.join(racks)}"
