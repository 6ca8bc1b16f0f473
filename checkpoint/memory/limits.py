"""How much memory this process may use: the host's, or less under a cgroup's limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controllers in a line of _OWN: the mount, limit, usage and prefix of statistics.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Room(NamedTuple):
    nbytes: int
    whose: str


def free() -> Room:
    """Caches count as free, as the kernel drops them before it kills anything."""
    host = Room(psutil.virtual_memory().available, "this host")
    return min([host, *(Room(limit - used, "its cgroup") for limit, used in _cgroups())])


def total() -> Room:
    host = Room(psutil.virtual_memory().total, "this host")
    return min([host, *(Room(limit, "its cgroup") for limit, _ in _cgroups())])


def _cgroups() -> Iterator[tuple[int, int]]:
    """The limit and use of each one above this process. A container sees its own as the root."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, own = line.split(":", 2)
        if version := _VERSIONS.get("memory" if "memory" in controllers else controllers):
            mount, limit, usage, prefix = version
            for name in Path(own), *Path(own).parents:
                folder = _ROOT / mount / name.relative_to("/")
                with suppress(OSError, ValueError):  # It has no limit, which may be spelled "max".
                    most, used = (int((folder / file).read_text()) for file in (limit, usage))
                    words = (folder / "memory.stat").read_text().split()
                    counts = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                    cache = (counts.get(f"{prefix}{k}_file", 0) for k in ("active", "inactive"))
                    yield most, used - sum(cache) - counts.get("slab_reclaimable", 0)
