"""The cost of paft while nothing fails: time a step, and memory."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from scripts.benchmarks.contenders import running
from scripts.benchmarks.figures import paired, row
from scripts.benchmarks.stamps import Work

SMALL = Work(width=1024, layers=5, samples=32)
LARGE = Work(width=2048, layers=12, samples=32)
WARM_UP_STEPS = 2


class Turns(NamedTuple):
    """By contender, one value a round."""

    seconds: dict[str, list[float]]
    private: dict[str, list[float]]  # MB
    staging: dict[str, list[float]]


def memory(pid: int) -> tuple[float, float]:
    """The peak of resident memory without mapped files and shared memory, and shared memory."""
    lines = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    sizes = {words[0]: int(words[1]) * 1024 / 1e6 for words in lines if words[-1] == "kB"}
    return sizes["VmHWM:"] - sizes["RssFile:"] - sizes["RssShmem:"], sizes["RssShmem:"]


def take_turns(names: list[str], work: Work, steps: int, rounds: int) -> Turns:
    turns = Turns(defaultdict(list), defaultdict(list), defaultdict(list))
    for number in range(rounds):
        for name in names[:: -1 if number % 2 else 1]:
            with running(name, work) as run:
                start = run.train(WARM_UP_STEPS)[-1]
                end = run.train(steps)[-1]
                sizes = [memory(pid) for n in range(work.replicas) for pid in run.pids(n)]
            turns.seconds[name].append((end.time - start.time) / (end.step - start.step))
            turns.private[name].append(max(private for private, _ in sizes))
            turns.staging[name].append(max(staging for _, staging in sizes))
    for name in names:
        row(f"{name}: seconds a step", turns.seconds[name])
    return turns


def _beside_ddp(work: Work, steps: int, rounds: int) -> None:
    print(f"Undisturbed, {work.parameters / 1e6:.1f}M parameters, {work.replicas} replicas")
    names = ["DDP", "paft", "paft exact", "DDP tuned"]
    seconds, private, staging = take_turns(names, work, steps, rounds)
    row("step: paft / DDP", paired(seconds["paft"], seconds["DDP"]), 1.05)
    row("step: paft exact / DDP", paired(seconds["paft exact"], seconds["DDP"]), 1.15)
    size = f"{work.parameters / 1e6:.0f}M parameters"
    row(f"step: paft / DDP tuned, {size}", paired(seconds["paft"], seconds["DDP tuned"]), 1.05)
    row("step: paft exact / DDP tuned", paired(seconds["paft exact"], seconds["DDP tuned"]))
    for name in names:
        row(f"{name}: MB a worker", private[name])
    row("paft: MB of staging, on the leader", staging["paft"])
    row("memory: paft / DDP", paired(private["paft"], private["DDP"]), 1.2)
    row("memory: paft / DDP tuned", paired(private["paft"], private["DDP tuned"]))


def small(rounds: int) -> None:
    _beside_ddp(SMALL, 15, rounds)


def large(rounds: int) -> None:
    _beside_ddp(LARGE, 4, rounds)


def short(rounds: int) -> None:
    print("Short steps, 2 replicas")
    work = Work(width=32, layers=2, samples=512, microbatches=2, replicas=2)
    seconds = take_turns(["DDP, DataLoader", "paft, Batches"], work, 500, rounds).seconds
    ratios = paired(seconds["paft, Batches"], seconds["DDP, DataLoader"])
    row("step: paft / DDP, 1,024 small samples", ratios, 1.2)
    work = Work(width=64, layers=120, samples=16, microbatches=2, replicas=2)
    seconds = take_turns(["DDP", "paft"], work, 100, rounds).seconds
    row("step: paft / DDP, 240 small tensors", paired(seconds["paft"], seconds["DDP"]), 1.05)


def sharded(rounds: int) -> None:
    work = SMALL._replace(replicas=2, ranks=2, microbatches=8)
    print(f"Undisturbed, {work.parameters / 1e6:.1f}M parameters, 2 replicas of 2 FSDP2 ranks")
    seconds = take_turns(["HSDP", "paft"], work, 5, rounds).seconds
    row("step: paft / HSDP", paired(seconds["paft"], seconds["HSDP"]), 1.05)


def trainer(rounds: int) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in AutoModelForCausalLM, AutoTokenizer:  # the contenders have no network
        kind.from_pretrained("distilbert/distilgpt2")
    print("Undisturbed, distilgpt2 under transformers' Trainer, 2 replicas")
    work = Work(width=0, layers=0, samples=4, microbatches=4, replicas=2)
    seconds = take_turns(["Trainer + DDP", "paft's Trainer"], work, 6, rounds).seconds
    row(
        "step: paft's / the library's",
        paired(seconds["paft's Trainer"], seconds["Trainer + DDP"]),
        1.1,
    )
