"""A fault to inject, as ``--inject`` describes it."""

from typing import Literal

import msgspec

from paft.fleet.worker import Phase

Kind = Literal[
    "kill",  # SIGKILL to a rank, the coordinator or the checkpoint writer
    "freeze",  # SIGSTOP, and SIGCONT after ``for``
    "fail",  # a slot, host or rack fails, and is repaired after ``for``
    "hang",
    "gil",  # hold the GIL for ``for``
    "raise",
    "flip",  # one bit of a weight
    "slow",  # add ``by`` to every later batch
    "poison",  # raise on every try of the step
    "preempt",
    "wipe",  # the snapshots in host memory are lost
    "damage",  # the newest checkpoint in ``dir``
    "away",  # ``dir`` is unavailable for ``for``
    "cut",  # the link between ``replica`` and ``peer``
]


class Fault(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to break, and when.

    *When* is one of ``step``, ``at``, ``every`` and ``rate``; a ``phase`` may go with any of
    them or stand alone. A victim that is not named is drawn at random from ``seed``.
    """

    text: str  # as it was typed
    kind: Kind
    target: Literal["worker", "coordinator", "writer"] = "worker"
    replica: int | Literal["all", "leader"] | None = None
    rank: int | None = None
    peer: int | None = None  # the replica at the other end of a cut link
    slot: str | None = None  # "rack/position"
    host: str | None = None  # "rack/tray"
    rack: int | None = None
    step: int | None = None
    phase: Phase | None = None
    at: float | None = None  # seconds into the run
    every: float | None = None  # seconds
    rate: float | None = None  # mean faults a second, at random times
    times: int | None = None  # the most faults that ``every`` or ``rate`` makes
    seed: int = 0
    duration: float | None = None  # ``for=``, in seconds; None is for good
    by: float | None = None  # seconds
    dir: str | None = None
