"""A job's settings, which every replica states and the coordinator stores."""

import sys

from msgspec import Struct

from paft.protocol.history import Keep


class JobSettings(Struct, frozen=True):
    """What must be alike on all replicas."""

    steps: int
    microbatches: int
    exact: bool = False
    shrink: bool = False
    checkpoint_every: int = 0  # 0: there is no storage
    snapshot_every: int | None = 0  # 0: there is no host memory; None: by its cost
    verify_every: int = 0
    described: tuple[tuple[str, str], ...] = ()  # only compared: the model, the data, ...
    audit_every: int = 0
    buildings: int = 0  # 0: as many as come to the first launch
    compression: str = ""  # between buildings
    outer_every: int = 0  # 0: no DiLoCo
    may_skip: bool = True
    forked: bool = False  # its start is another run's checkpoint
    ramps: bool = False  # members say how large each step is, and ``microbatches`` is 1

    @property
    def most(self) -> int:
        """The microbatches that a step can have, and so the members that can be of use."""
        return sys.maxsize if self.ramps else self.microbatches

    @property
    def counts_sites(self) -> bool:
        """Whether the number of buildings changes the result."""
        return bool(self.compression or self.outer_every)

    @property
    def last_keep(self) -> Keep:
        """Where the job's last state goes."""
        return "storage" if self.checkpoint_every else "" if self.snapshot_every == 0 else "memory"
