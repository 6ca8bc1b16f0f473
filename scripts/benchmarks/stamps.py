"""What passes between a measure and its contenders. It needs nothing but the standard library."""

from typing import NamedTuple


class Work(NamedTuple):
    """An MLP of square layers under AdamW."""

    width: int
    layers: int
    samples: int  # in a microbatch, on each rank
    microbatches: int = 12  # in a step, over the whole job
    pause: float = 0.0  # seconds a microbatch sleeps, as if it waited for its own accelerator
    start: float = 0.0  # seconds a script sleeps before its loop, as if it loaded a model
    replicas: int = 3
    ranks: int = 1  # of a replica
    checkpoints: bool = False
    stepped: bool = False  # each step after the first waits for a byte from its replica's pipe

    @property
    def parameters(self) -> int:
        return self.layers * self.width * (self.width + 1)


class Stamp(NamedTuple):
    """One process has applied one step."""

    time: float  # monotonic, and so comparable between the processes of a machine
    replica: int
    pid: int
    step: int
    microbatches: int  # of its own that went into the step
    busy: float  # seconds in their forward and backward passes
