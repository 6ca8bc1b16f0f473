"""Which host keeps the copies of which host's snapshots."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple


class Place(NamedTuple):
    """What a host may be lost together with, the largest first."""

    building: str
    rack: int
    machine: str


def pair_off(places: Mapping[int, Place]) -> dict[int, int]:
    """Give each host a neighbour on another machine, as far away as can be. No two share one.

    The hosts stand in a ring, and each looks as far ahead as the largest building has hosts; with
    one building the largest rack, and with one rack the largest machine.
    """
    ring = sorted(places, key=lambda host: (places[host], host))
    for level in 1, 2, 3:
        if len(sizes := Counter(place[:level] for place in places.values())) > 1:
            ahead = max(sizes.values())
            pairs = zip(ring, ring[ahead:] + ring[:ahead], strict=True)
            return {a: b for a, b in pairs if places[a].machine != places[b].machine}
    return {}
