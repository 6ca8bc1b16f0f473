"""A second way to sum, which rounds at fixed nodes as compression between buildings would."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from paft.collectives.reduce.reduction import Reducer
from paft.collectives.sums import tree
from tests.collectives.members import bits, run
from tests.collectives.steps import expected, mlp, share_out, step

COUNT = 7
PAIRS = [(0, 2), (2, 4), (4, 6), (6, 7)]


class RoundedPairs:
    """Everyone sends everything to everyone. Each pair of microbatches counts as a bfloat16."""

    released = False

    def cover(self, root, positions):
        return [node for pair in PAIRS for node in tree.cover(pair, positions)]

    def bind(self, group, covers):
        return partial(self._sum, group, covers)

    def release(self):
        self.released = True

    def _sum(self, group, covers, buffers, transport):
        nodes = covers or [[member] for member in range(group.size)]
        own = {node: each.clone() for node, each in zip(nodes[group.index], buffers, strict=False)}
        theirs = {node: torch.empty_like(buffers[0]) for p in group.peers for node in nodes[p]}
        transport.exchange(
            group.peers,
            [(peer, each) for peer in group.peers for each in own.values()],
            [(peer, theirs[node]) for peer in group.peers for node in nodes[peer]],
        )
        known = own | theirs
        if covers:
            buffers[0].copy_(rounded_sum(known))
        else:
            buffers[0].copy_(sum(known[member] for member in range(group.size)).bfloat16())


def rounded_sum(known):
    pairs = (tree.total(pair, known, lambda left, right, _: left + right) for pair in PAIRS)
    return sum(pair.bfloat16().float() for pair in pairs)


def gradient(position):
    return torch.randn(2, 50, generator=torch.Generator().manual_seed(position))


def work(model, position):
    sum((p * row).sum() for p, row in zip(model, gradient(position), strict=True)).backward()


def test_an_exact_sum_rounds_where_its_summation_says_whoever_computes_what():
    def body(member):
        model, seen = nn.ParameterList(torch.zeros(50) for _ in range(2)), set()
        summation, chance = RoundedPairs(), random.Random(0)
        reducer = Reducer(list(model), exact=True, sharded=False, summation=summation)
        for size in (1, 2, 3):
            group = member.group(size, range(size)) if member.index < size else None
            for _ in range(5):
                shares = [[] for _ in range(size)]
                for position in chance.sample(range(COUNT), COUNT):
                    chance.choice(shares).append(position)
                if group:
                    step(reducer, group, model, tuple(map(tuple, shares)), work)
                    seen.add(bits(torch.stack([p.grad for p in model])))
        reducer.close()
        assert summation.released
        return seen

    results = run(3, body)
    leaves = {(position, position + 1): gradient(position) for position in range(COUNT)}
    assert not torch.allclose(rounded_sum(leaves), sum(leaves.values()), atol=1e-4)
    assert results == [{bits(rounded_sum(leaves) / COUNT)}] * 3


@pytest.mark.parametrize("size", [1, 2])
def test_a_sum_in_free_order_passes_through_its_summation_too(size):
    def body(member):
        model = mlp()
        parameters = list(model.parameters())
        reducer = Reducer(parameters, exact=False, sharded=False, summation=RoundedPairs())
        step(reducer, member.group(), model, share_out(4, size))
        for parameter, total in zip(parameters, expected(mlp(), 4), strict=True):
            assert torch.equal(parameter.grad, parameter.grad.bfloat16().float())
            torch.testing.assert_close(parameter.grad, total, rtol=0.01, atol=1e-4)

    run(size, body)
