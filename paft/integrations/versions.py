"""Stops an adapter at once if its library lacks what the adapter calls, replaces or writes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from pkgutil import resolve_name

Needs = Mapping[str, Sequence[str]]
"""By ``module:Class`` or ``module:``, its members. ``name(a, b)`` must work with just those."""


def require(project: str, found: str, works: tuple[str, str], needs: Needs) -> None:
    """``works`` is the oldest and the newest series that were tried. A later one may work too."""
    oldest, newest = works
    why = "it is too old" if _series(found) < _series(oldest) else next(_faults(needs), None)
    if why:
        known = f"{oldest}.x" if oldest == newest else f"{oldest} to {newest}"
        raise ImportError(
            f"paft cannot drive {project} {found} ({why}); the versions {known} work: "
            f"pip install '{project}>={oldest},<={newest}.99'"
        )


def _series(version: str) -> list[int]:
    return list(map(int, version.split(".")[:2]))


def _faults(needs: Needs) -> Iterator[str]:
    for path, members in needs.items():
        try:
            owner = resolve_name(path)
        except (ImportError, AttributeError) as error:
            yield str(error)
            continue
        for member in members:
            if not _has(owner, member):
                yield f"{owner.__name__} has no {member}"


def _has(owner: object, member: str) -> bool:
    name, call, arguments = member.removesuffix(")").partition("(")
    if not hasattr(owner, name):
        return not call and _is_set_by_constructor(owner, name)
    try:
        if call:
            named = dict.fromkeys(arguments.replace(",", " ").split())
            inspect.signature(getattr(owner, name)).bind("self", **named)
    except TypeError:
        return False
    return True


def _is_set_by_constructor(kind: object, name: str) -> bool:
    """Writing to an attribute that has been renamed would fail in silence."""
    constructors = (inspect.unwrap(each.__init__) for each in getattr(kind, "__mro__", ()))
    return any(inspect.isfunction(each) and name in each.__code__.co_names for each in constructors)
