"""Numbers as people type them on a command line, and the options that take them."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import typer

from paft.text import seconds_in

_NUMBER = re.compile(
    r"""\+?
    (?P<digits> (?: [1-9][0-9]{0,2} (?:[,\ \u00a0\u202f][0-9]{3})+ | [0-9]+ (?:_[0-9]+)* )?
        (?P<fraction> \.[0-9]* )? )
    (?: (?P<exponent> e[+-]?[0-9]{1,2} ) | \ ?(?P<suffix> [kK]i? | Mi? ) )?""",
    re.VERBOSE,
)
_SUFFIXES = {"": 1, "K": 1000, "M": 1000**2, "KI": 1024, "MI": 1024**2}
_LARGEST = 10**15


def number(parser: Callable[[str], object], metavar: str, help: str, default: object = "") -> Any:
    """An option that one of the functions below parses. ``default`` is what its help shows."""
    shown = f"{default:g}" if isinstance(default, float) else str(default)
    return typer.Option(parser=parser, metavar=metavar, help=help, show_default=shown or True)


def amount(typed: str | float) -> float:
    """A quantity from zero up, such as ``0.5``, ``54,000``, ``5.4e4`` or ``54K``."""
    return float(_read(str(typed))[0])


def positive_amount(typed: str | float) -> float:
    if not (value := amount(typed)):
        raise typer.BadParameter(f"{typed!r} must be above zero.")
    return value


def _timed(bare: Callable[[str], float], unit: str = "s") -> Callable[[str], float]:
    """Also take ``30s`` or ``5m``. A bare number, and the result, are in ``unit``."""

    def parse(typed: str) -> float:
        with suppress(ValueError):
            if str(typed).strip()[-1:].isalpha():
                return bare(repr(seconds_in(typed) / seconds_in(f"1{unit}")))
        return bare(typed)

    return parse


seconds, hours = _timed(amount), _timed(amount, "h")
positive_hours, positive_days = _timed(positive_amount, "h"), _timed(positive_amount, "d")


def time_limit(help: str, *, least: float | None = None) -> Any:
    """An option in seconds: above zero, or else from ``least`` up and perhaps endless."""

    def limit(typed: str) -> float:
        with suppress(ValueError):
            value = float(typed)
            if 0 < value < math.inf if least is None else value >= least:
                return value
        bound = "above zero" if least is None else f"of {least:g} s or more"
        raise typer.BadParameter(f"{typed!r} is not a time {bound}, such as 30, 30s or 5m.")

    return typer.Option(parser=_timed(limit), metavar="TIME", help=help)


def count(typed: str | int) -> int:
    """A whole number from zero up, such as ``32768``, ``32,768``, ``32_768`` or ``32Ki``."""
    value, match = _read(str(typed))
    suffix = (match["suffix"] or "").upper()
    if suffix in ("K", "M"):
        # People who count GPUs mean 32,768 by 32K, and 100,000 by 100K.
        binary = value / _SUFFIXES[suffix] * _SUFFIXES[suffix + "I"]
        raise typer.BadParameter(
            f"{typed!r} could be {value:,.0f} or {binary:,.0f}; write out the one you mean."
        )
    # In much of the world 32.000 is thirty-two thousand.
    if value % 1 or (match["fraction"] and not (suffix or match["exponent"])):
        raise typer.BadParameter(f"{typed!r} is not a whole number, such as 32768 or 32,768.")
    return int(value)


def positive_count(typed: str | int) -> int:
    if not (value := count(typed)):
        raise typer.BadParameter(f"{typed!r} must be at least 1.")
    return value


def _read(typed: str) -> tuple[Decimal, re.Match[str]]:
    match = _NUMBER.fullmatch(typed.strip().replace("E", "e"))
    if not match or not match["digits"].strip("."):
        raise typer.BadParameter(
            f"{typed!r} is not a number from zero up, such as 32768, 32,768 or 0.5 (no unit)."
        )
    value = Decimal(re.sub(r"[^0-9.]", "", match["digits"]) + (match["exponent"] or ""))
    value *= _SUFFIXES[(match["suffix"] or "").upper()]
    if value > _LARGEST or 0 < value < 1 / _LARGEST:
        raise typer.BadParameter(f"{typed!r} is outside the limits of 1e-15 and 1e15.")
    return value, match
