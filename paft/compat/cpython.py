"""What CPython does not publish: quick ways to tell that a container is unchanged, and bytecode."""

import ctypes
import dis
import itertools
import sys
from types import CodeType
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
# A list's array and a dict's version both follow the object's header and its length.
_OFFSET = object.__basicsize__ + _WORD
_MOST_INLINE = 30  # attributes that an object holds itself, and may set behind its dict's back
_compare = ctypes.PyDLL(None).memcmp  # holds the GIL, so no thread can free what it reads
_compare.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def addresses(items: list[Any]) -> bytes:
    """The ``id`` of each item."""
    return ctypes.string_at(_array(items).value or 0, len(items) * _WORD)


def same_objects(one: list[Any], other: list[Any]) -> bool:
    arrays, size = (_array(one), _array(other)), len(one) * _WORD
    return len(one) == len(other) and not _compare(*arrays, size)


def same_bytes(one: int, other: int, size: int) -> bool:
    return not _compare(one, other, size)


def version_of(table: dict[Any, Any]) -> ctypes.c_uint64 | None:
    """Its ``value`` changes with every change of the dict, if this Python keeps one for it."""
    inline = sys.version_info >= (3, 13) and len(table) <= _MOST_INLINE
    if inline or sys.version_info >= (3, 14):
        return None
    return ctypes.c_uint64.from_address(id(table) + _OFFSET)


def _array(items: list[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p.from_address(id(items) + _OFFSET)


def attributes_of_self(code: CodeType) -> tuple[set[str], set[str]]:
    """The names that a method assigns on its first argument, and those that it reads there."""
    assigned, read = set[str](), set[str]()
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for before, step in itertools.pairwise(steps):
        # Since Python 3.13, one instruction may name two variables.
        last = before.argval[-1:] if type(before.argval) is tuple else (before.argval,)
        is_variable = "LOAD_FAST" in before.opname or before.opname == "LOAD_DEREF"
        on_self = is_variable and last == code.co_varnames[:1]
        if step.opname == "STORE_ATTR" and (on_self or before.opname == "SWAP"):  # as by +=
            assigned.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and on_self:
            read.add(step.argval)
    return assigned, read
