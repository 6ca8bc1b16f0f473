from hypothesis import given, settings
from hypothesis import strategies as st

from paft.collectives.sums import tree


def spell(root, known):
    return tree.total(root, known, lambda left, right, _: f"({left}+{right})")


def leaves(count):
    return {(position, position + 1): str(position) for position in range(count)}


def test_the_shape_of_the_tree_is_fixed():
    assert spell((0, 1), leaves(1)) == "0"
    assert spell((0, 7), leaves(7)) == "(((0+1)+(2+3))+((4+5)+6))"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=40))
def test_any_shares_add_up_along_the_same_tree(owners):
    root, every = (0, len(owners)), leaves(len(owners))
    shares = [[p for p, owner in enumerate(owners) if owner == member] for member in range(4)]
    known = {node: spell(node, every) for share in shares for node in tree.cover(root, share)}
    assert sum(stop - start for start, stop in known) == len(owners)
    assert spell(root, known) == spell(root, every)


def test_a_contiguous_share_needs_few_nodes():
    assert tree.cover((0, 12), range(4, 8)) == [(4, 8)]
    assert tree.cover((0, 12), range(6, 12)) == [(6, 8), (8, 12)]
