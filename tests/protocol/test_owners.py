"""Each piece of the protocol's state has one owner, whose own methods alone change it."""

import ast

import pytest

from tests.jobs import ROOT

CHANGES = {"add", "append", "clear", "discard", "extend", "pop", "remove", "setdefault", "update"}


def foreign_writes(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node.value if isinstance(node, ast.Subscript) else node
        elif isinstance(node, ast.Attribute) and node.attr in CHANGES:
            target = node.value
        else:
            continue
        if isinstance(target, ast.Attribute) and ast.unparse(target.value) != "self":
            yield ast.unparse(node)


def test_writes_to_another_objects_fields_are_found():
    source = "self.a = 1; self.b[0] = 1; state.a = 1; del self.c.d[0]; state.e.add(1); f[0] = 1"
    assert sorted(foreign_writes(source)) == ["self.c.d[0]", "state.a", "state.e.add"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("paft/protocol/**/*.py")), ids=lambda p: p.name)
def test_nobody_changes_another_objects_fields(path):
    assert not list(foreign_writes(path.read_text()))
