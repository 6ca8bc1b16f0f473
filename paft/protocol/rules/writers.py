"""Which replicas stage a state, and which share the writing of a checkpoint."""

from collections.abc import Mapping, Sequence

from paft.protocol.history import Keep

MOST = 4  # each holds the state in host memory
LEAST_BYTES = 64 << 20  # of a rank's state: less is written sooner than it is shared

Hosts = Mapping[int, tuple[str, ...]]  # of each rank, by life, for the replicas that are able


def savers(
    keep: Keep, leader: int | None, hosts: Hosts, sites: Mapping[int, int], most: int = 2
) -> dict[int, Keep]:
    """The leader stages the state, and so does a replica that is unlikely to be lost with it."""
    first, *others = _spread([_first(leader, hosts)], most, hosts, sites)
    return {first: keep} | dict.fromkeys(others, "memory")


def choose(
    earlier: Sequence[int], leader: int | None, hosts: Hosts, sites: Mapping[int, int]
) -> tuple[int, ...]:
    """Replicas with links of their own, or none if there are no two such. The first publishes.

    Earlier writers keep their order, so the first holds every state that any of them does.
    """
    kept = [life for life in earlier if life in hosts]
    chosen = _spread(kept or [_first(leader, hosts)], MOST, hosts, sites)
    return tuple(chosen) if kept or len(chosen) > 1 else ()


def _first(leader: int | None, hosts: Hosts) -> int:
    return leader if leader is not None and leader in hosts else next(iter(hosts))


def _spread(lives: list[int], most: int, hosts: Hosts, sites: Mapping[int, int]) -> list[int]:
    """Add replicas whose ranks are all on other hosts than the same ranks of these."""
    chosen = list(lives)

    def closeness(life: int) -> tuple[int, int]:
        neighbours = sum(sites[life] == sites[each] for each in chosen)
        return neighbours, sum(len(set(hosts[each]).intersection(hosts[life])) for each in chosen)

    def is_elsewhere(life: int) -> bool:
        return all(all(map(str.__ne__, hosts[life], hosts[each])) for each in chosen)

    while len(chosen) < most and (elsewhere := list(filter(is_elsewhere, hosts))):
        chosen.append(min(elsewhere, key=closeness))
    return chosen
