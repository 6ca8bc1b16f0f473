"""Faults that paft injects, as they need a place in the step or the victim's help."""

from collections.abc import Iterator

from scripts.benchmarks.soak.setups import Setup

PHASES = ("forward", "backward", "reduce", "vote", "commit", "optimizer", "checkpoint")
MIX = {  # and each fault's share. A flipped bit is left out: a lone survivor would keep it.
    **{f"kill:phase={phase}": 3 for phase in (*PHASES, "heal", "donate")},
    "kill:phase=restore": 1,
    "kill:replica=leader": 3,
    "kill:replica=all": 1,
    "kill:coordinator,phase=commit": 2,
    "hang": 0.3,
    "gil:for=200ms": 20,
    "raise:phase=backward,times=2": 3,  # a launch; a third in one microbatch rightly ends the job
    "slow:by=20ms": 4,
    "cut": 4,
    "fail:for=1s": 3,
}
BETWEEN_REPLICAS = "cut", "kill:phase=heal", "kill:phase=donate"
WITH_BUILDINGS = {"fail:building={building},for=1s": 2}


def flags(setup: Setup, rate: float, seed: int) -> Iterator[str]:
    """Each fault at its own rate, so that they add up to ``rate``."""
    mix = MIX | (WITH_BUILDINGS if setup.buildings else {})
    if setup.replicas == 1:
        mix = {fault: share for fault, share in mix.items() if fault not in BETWEEN_REPLICAS}
        rate /= 3  # each fault stops the whole job, which would hardly commit a step
    for fault, share in mix.items():
        text = fault.format(building="building1" if setup.hosts > 1 else 1)
        own = rate * share / sum(mix.values())
        yield f"--inject={text}{',' if ':' in text else ':'}rate={own:.5f},seed={seed}"
