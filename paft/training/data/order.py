"""Which samples stand at a run of offsets: ``seeding.shuffled``, a block at a time."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from paft.training.data import seeding

_BLOCK = 4096  # offsets
_MOST_TABLED = 16  # bits: a round's noise is computed once an epoch for each value of a half


def indices(offsets: range, length: int, seed: int) -> list[int]:
    if seeding.half_of(length) > _MOST_TABLED or len(offsets) < 16:
        return [seeding.shuffled(offset, length, seed) for offset in offsets]
    found: list[int] = []
    while len(found) < len(offsets):
        epoch, place = divmod(offsets.start + len(found), length)
        block, skipped = divmod(place, _BLOCK)
        found += _block(epoch, block, length, seed)[skipped : skipped + len(offsets) - len(found)]
    return found


@lru_cache(4)
def _block(epoch: int, block: int, length: int, seed: int) -> list[int]:
    half, noises = seeding.half_of(length), _noises(epoch, length, seed)
    found = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, length))
    walking = np.arange(len(found))
    while len(walking):
        left, right = np.divmod(found[walking], 1 << half)
        for noise in noises:
            left, right = right, left ^ noise[right]
        found[walking] = walked = left << half | right
        walking = walking[walked >= length]
    result: list[int] = found.tolist()
    return result


@lru_cache(2)
def _noises(epoch: int, length: int, seed: int) -> NDArray[np.int64]:
    key, halves = seeding.derive(seed, "epoch", epoch), range(1 << seeding.half_of(length))
    rounds = range(seeding.ROUNDS)
    return np.array(
        [[seeding.noise(key, turn, at) & halves[-1] for at in halves] for turn in rounds]
    )
