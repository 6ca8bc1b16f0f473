"""Stored records and JSON output, as records.txt pins them. Lines may be added, never changed."""

from pathlib import Path
from typing import get_args

from msgspec import NODEFAULT, inspect

from paft import events
from paft.checkpoint.store import format
from paft.checkpoint.tools import overview
from paft.control.store.interface import Record
from paft.fleet.records import SupervisorRecord
from paft.goodput.status import RunStatus
from paft.goodput.summary import RunReport
from paft.projection.planner import ClusterPlan
from paft.projection.simulator import Projection

ROOTS = {
    **{f"event {kind.__struct_config__.tag}": kind for kind in get_args(events.AnyEvent)},
    "manifest": format.Manifest,
    "coordinator": Record,
    "supervisor": SupervisorRecord,
    "paft report": RunReport,
    "paft status": RunStatus,
    "paft plan": ClusterPlan,
    "paft simulate": Projection,
    "paft checkpoint show": overview.Shown,
}


def leaves(path, kind):
    """No class's name appears, as none is stored."""
    match kind:
        case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
            placed = getattr(kind, "array_like", isinstance(kind, inspect.NamedTupleType))
            for place, field in enumerate(kind.fields):
                required = field.default is field.default_factory is NODEFAULT
                name = f"{place if placed else field.encode_name}{'' if required else '?'}"
                yield from leaves(f"{path}.{name}", field.type)
        case inspect.UnionType(types):
            yield from (line for each in types for line in leaves(path, each))
        case inspect.TupleType(types):
            yield from (
                line for n, each in enumerate(types) for line in leaves(f"{path}.{n}", each)
            )
        case inspect.CollectionType():
            yield from leaves(f"{path}[]", kind.item_type)
        case inspect.DictType():
            yield from leaves(f"{path} key", kind.key_type)
            yield from leaves(f"{path}{{}}", kind.value_type)
        case inspect.LiteralType(values):
            yield from (f"{path} = {value}" for value in values)
        case _:
            yield f"{path}: {type(kind).__name__.removesuffix('Type').lower()}"


def records():
    yield from (f"checkpoint format {format.FORMAT}", f"event log format {events.LOG_FORMAT}")
    for name, root in ROOTS.items():
        yield from leaves(name, inspect.type_info(root))


def test_the_records_are_the_pinned_ones():
    pinned = Path(__file__).with_name("records.txt").read_text().splitlines()
    assert sorted(records()) == sorted(pinned)
