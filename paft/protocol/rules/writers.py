"""Which replicas share the writing of a checkpoint. The first of them publishes it."""

from collections.abc import Mapping, Sequence

MOST = 4  # each holds the state in host memory
LEAST_BYTES = 64 << 20  # of a rank's state: less is written sooner than it is shared


def choose(
    earlier: Sequence[int],
    leader: int | None,
    hosts: Mapping[int, tuple[str, ...]],
    homes: Mapping[int, int],
) -> tuple[int, ...]:
    """Replicas with links of their own, or none if there are no two such.

    Earlier writers keep their order, so the first holds every state that any of them does.
    ``hosts`` gives the host of each rank of the able replicas, and ``homes`` their buildings.
    """

    def closeness(life: int) -> tuple[int, int]:
        near = sum(homes[life] == homes[each] for each in chosen)
        return near, sum(len(set(hosts[each]).intersection(hosts[life])) for each in chosen)

    kept = [life for life in earlier if life in hosts]
    chosen = [*kept] or [leader if leader is not None and leader in hosts else next(iter(hosts))]
    while len(chosen) < MOST:
        apart = [
            life
            for life in hosts
            if all(all(map(str.__ne__, hosts[life], hosts[each])) for each in chosen)
        ]
        if not apart:
            break
        chosen.append(min(apart, key=closeness))
    return tuple(chosen) if kept or len(chosen) > 1 else ()
