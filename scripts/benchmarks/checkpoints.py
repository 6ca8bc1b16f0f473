"""Measures paft's checkpoints beside torch.distributed.checkpoint (DCP) and torch-checkpointing.

    scripts/bench checkpoints [--device cuda] [--rounds 5] [--only speed]

The state is real AdamW state from fine-tuning distilgpt2, about 1 GB. In each round the contenders
take turns on the same state. A ratio is the median over rounds, with its least and greatest value.
Restores read from a warm page cache into live tensors. It needs about 12 GB of memory. The peers'
stores listen on every interface, so on a shared network run it in a namespace with only loopback.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from scripts.benchmarks import checkpoint_costs as costs
from scripts.benchmarks import checkpoint_peers as peers
from scripts.benchmarks import checkpoint_states
from scripts.benchmarks.checkpoint_states import Live, Tensors
from scripts.benchmarks.figures import row
from scripts.benchmarks.paced_storage import paced

WARM_UP_ROUNDS = 2
LINEAR = 1.25  # how much more a byte or a tensor may cost at ten times the size
PEER = "torch-checkpointing"

# What is compared: its name, the two timings, and the most that their ratio should be.
RATIOS = [
    ("blocking with overlap / DCP's default", "paft blocks", "DCP default blocks", 0.02),
    ("blocking with overlap / DCP's best", "paft blocks", "DCP best blocks", None),
    (f"blocking with overlap / {PEER}", "paft blocks", f"{PEER} blocks", None),
    ("blocking without overlap / a warm copy", "paft no overlap blocks", "warm copy", 1.2),
    ("durable, local, uncompressed / DCP's best", "paft durable", "DCP best durable", 1.0),
    (f"durable, local, uncompressed / {PEER}", "paft durable", f"{PEER} durable", None),
    ("durable, local, delta / DCP's best", "paft delta durable", "DCP best durable", None),
    ("durable, 200 MB/s, delta / DCP's best", "paft paced durable", "DCP paced durable", 0.8),
    ("restore from memory / DCP's load", "paft memory loads", "DCP best loads", 0.4),
    ("restore from disk, delta / DCP's load", "paft delta loads", "DCP best loads", 2.5),
    ("restore from disk, uncompressed / DCP's load", "paft loads", "DCP best loads", None),
    (f"restore from disk, uncompressed / {PEER}", "paft loads", f"{PEER} loads", None),
]


class Timings:
    def __init__(self, live: Live, states: list[Tensors], cuda: bool) -> None:
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._live, self._states = live, states
        self._settle: Callable[[], None] = torch.cuda.synchronize if cuda else lambda: None

    def save(self, name: str, contender: Any, **options: Any) -> None:
        self._settle()
        started = time.perf_counter()
        wait = contender.save(**options)
        self.seconds[f"{name} blocks"].append(time.perf_counter() - started)
        wait()
        self.seconds[f"{name} durable"].append(time.perf_counter() - started)
        contender.tidy()

    def run(self, name: str, action: Callable[[], object]) -> None:
        self._settle()
        started = time.perf_counter()
        action()
        self._settle()
        self.seconds[name].append(time.perf_counter() - started)

    def load(self, name: str, action: Callable[[], object]) -> None:
        self._live.become(self._states[0])
        self.run(f"{name} loads", action)
        self._live.check(self._states[1])


def speed(folder: Path, states: list[Tensors], options: argparse.Namespace) -> None:
    cuda = options.device.startswith("cuda")
    live = Live(states[0], options.device)
    timings = Timings(live, states, cuda)
    copies = {k: torch.zeros(t.shape, pin_memory=cuda) for k, t in live.held()}

    def warm_copy() -> None:
        for key, tensor in live.held():
            copies[key].copy_(tensor, non_blocking=True)

    contenders: dict[str, Any] = {
        "paft": peers.Paft(str(folder / "plain"), live, compress=False),
        "DCP default": peers.DefaultDcp(folder / "default", live),
        "DCP best": peers.BestDcp(folder / "best", live, cuda),
        "paft delta": peers.Paft(str(folder / "delta"), live),
        "paft paced": peers.Paft(paced(folder / "paced"), live),
        "DCP paced": peers.BestDcp(folder / "best-paced", live, cuda, slow=True),
    }
    if not options.offline and peers.install_torch_checkpointing(options.cache):
        contenders[PEER] = peers.TorchCheckpointing(folder / "peer", live)
    else:
        print(f"{PEER} is not installed, and is left out.")
    with contextlib.ExitStack() as stack:
        for contender in contenders.values():
            stack.callback(contender.close)
        job = stack.enter_context(costs.job_checkpointer(None))
        for name, contender in contenders.items():  # The bases of the deltas.
            timings.save(name, contender)
        for index in range(WARM_UP_ROUNDS - 1 + options.rounds):
            # paft does not rewrite what is unchanged, so the uncompressed saves alternate.
            live.become(states[0])
            timings.run("warm copy", warm_copy)
            timings.save("paft no overlap", contenders["paft"], overlap=False)
            live.become(states[1])
            for name, contender in contenders.items():
                timings.save(name, contender)
            job.stage(index, live.state, durable=False, meta={})
            job.confirm(index)
            job.wait_published()
            timings.load("paft memory", partial(job.restore, live.state))
            for name in ("paft", "paft delta", "DCP best", PEER):
                if name in contenders:
                    timings.load(name, contenders[name].load)
    seconds = {name: times[-options.rounds :] for name, times in timings.seconds.items()}
    print("Ratios of times")
    for name, ours, theirs, most in RATIOS:
        if theirs in seconds:
            row(name, [a / b for a, b in zip(seconds[ours], seconds[theirs], strict=True)], most)
    print("The times, in seconds")
    for name in sorted({name for _, *names, _ in RATIOS for name in names} & seconds.keys()):
        row(name, seconds[name])


def size(folder: Path, states: list[Tensors], options: argparse.Namespace) -> None:
    base, later = states
    print("Stored size over raw size")
    shares = costs.stored_shares(folder, states)
    row("size of a base", shares[:1], 0.85)
    row("size of a delta, 10 steps on", shares[1:], 0.76)
    weights = [{k: t.bfloat16() for k, t in s.items() if k.startswith("weight/")} for s in states]
    row("bf16 weights, 10 steps on", costs.stored_shares(folder, weights)[1:], 0.17)
    block = {key: tensor for key, tensor in later.items() if ".h.5." in key}
    changed = sum(t.nbytes for t in block.values()) / sum(t.nbytes for t in base.values())
    frozen = costs.stored_shares(folder, [base, base | block])[1:]
    row(f"only the last block changed ({changed:.1%} of the state)", frozen, changed + 0.01)
    print("Coding, in GB/s a core")
    row("coding a base", [costs.codec_speed(base, None) for _ in range(options.rounds)], least=1.4)
    row(
        "coding a delta", [costs.codec_speed(later, base) for _ in range(options.rounds)], least=0.7
    )


def growth(folder: Path, states: list[Tensors], options: argparse.Namespace) -> None:
    def measure(states: list[Tensors], units: int) -> tuple[float, list[float]]:
        live = Live(states[0], options.device)
        memory = costs.extra_memory(folder, live, states)
        seconds = costs.delta_seconds(folder, live, states, options.rounds)
        return memory / units, [each / units for each in seconds]

    def compare(name: str, *both: tuple[float, list[float]]) -> None:
        (small_memory, small_times), (memory, times) = both
        row(f"time {name}", [a / b for a, b in zip(times, small_times, strict=True)], LINEAR)
        row(f"memory {name}", [memory / small_memory], LINEAR)

    def nbytes(state: Tensors) -> int:
        return sum(tensor.nbytes for tensor in state.values())

    print("Extra host memory over the state, with every buffer in use")
    whole = measure(states, nbytes(states[0]))
    row("memory of a Checkpointer", [whole[0]], 3.2)
    as_job = costs.extra_memory(folder, Live(states[0], options.device), states, as_job=True)
    row("memory of a Job, with its snapshots", [as_job / nbytes(states[0])], 3.2)
    print("Growth, where 1 is linear")
    parts = (".h.5.", ".wpe.")
    small = [{k: t for k, t in s.items() if any(part in k for part in parts)} for s in states]
    sizes = f"{nbytes(states[0]) / 1e6:.0f} MB / at {nbytes(small[0]) / 1e6:.0f} MB"
    compare(f"a byte at {sizes}", measure(small, nbytes(small[0])), whole)
    many = [
        checkpoint_states.random_like({f"layer{n}.weight": (4096,) for n in range(count // 4)})
        for count in (1_000, 10_000)  # With its moments and its step, a parameter makes four.
    ]
    compare("a tensor at 10,000 / at 1,000", measure(many[0], 1_000), measure(many[1], 10_000))


def main() -> None:
    sections = {"size": size, "speed": speed, "growth": growth}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="where the state lives")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=sections, action="append")
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "paft-benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, help="for the states and the peer")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: the cache)")
    parser.add_argument(
        "--offline",
        action="store_true",
        help="download nothing: use random numbers in distilgpt2's shapes, and leave out sizes",
    )
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    if options.offline:
        states = checkpoint_states.random_like(checkpoint_states.distilgpt2_shapes())
        del sections["size"]
    else:
        states = checkpoint_states.fine_tuned(options.cache)
    megabytes = sum(tensor.nbytes for tensor in states[0].values()) / 1e6
    print(
        f"{megabytes:.0f} MB of {'random' if options.offline else 'fine-tuned'} AdamW state on "
        f"{options.device}; torch {torch.__version__}; {len(os.sched_getaffinity(0))} cores"
    )
    warnings.simplefilter("ignore")
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # DCP's writer process logs to the standard output that it inherits.
    # The peers' writer processes need a process group, on a store that they can reach.
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    for name, section in sections.items():
        if name in (options.only or sections):
            with tempfile.TemporaryDirectory(dir=options.folder or options.cache) as folder:
                section(Path(folder), states, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
