"""Trains the GPT example undisturbed, then under faults, and checks that the weights are equal."""

import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from paft.goodput.accounting import account
from paft.goodput.summary import RunReport
from paft.text import counted, duration

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_gpt.py"
FAULTS = ["kill:replica=1,step=30", "kill:replica=all,step=70"]


@dataclass(frozen=True)
class Run:
    losses: dict[int, float]
    weight_hash: str
    report: RunReport


def train(run_dir: Path, faults: list[str]) -> Run:
    options = ["--replicas", "3", "--run-dir", str(run_dir), *(f"--inject={f}" for f in faults)]
    script = [str(EXAMPLE), "--checkpoint-dir", str(run_dir / "checkpoints")]
    output = ""
    with subprocess.Popen(
        [sys.executable, "-m", "paft", "run", *options, *script],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        for line in launcher.stdout or ():
            print(f"  {line}", end="", flush=True)
            output += line
    hashes = re.findall(r"weight hash: (\w+)", output)
    if launcher.returncode or not hashes:
        sys.exit(f"The run failed with exit code {launcher.returncode}; see {run_dir}.")
    losses = {int(n): float(loss) for n, loss in re.findall(r"step (\d+): loss (\S+)", output)}
    return Run(losses, hashes[-1], account(run_dir))


def show_losses(calm: Run, stormy: Run) -> None:
    print(f"\n{'loss at step':>14}{'undisturbed':>18}{'with faults':>18}")
    for step, loss in calm.losses.items():
        # A line is lost if the leader is killed between the commit and its print.
        other = f"{stormy.losses[step]:.4f}" if step in stormy.losses else "-"
        print(f"{step:>14}{loss:>18.4f}{other:>18}")
    print(f"{'weight hash':>14}{calm.weight_hash:>18}{stormy.weight_hash:>18}")


def show_costs(report: RunReport) -> None:
    print(f"\nWhat the faults cost, with a step of {duration(report.costs.step_seconds or 0)}:")
    for rolled_back, group in groupby(report.interruptions, lambda loss: loss.rolled_back):
        losses = list(group)
        cost = duration(sum(loss.cost_seconds for loss in losses))
        back = duration(max(loss.rejoin_seconds or 0 for loss in losses))
        outcome = f"the others went on, and it was back in {back}"
        if rolled_back:
            outcome = f"the job rolled back and redid {counted(report.lost_steps, 'step')}"
        who = counted(len(losses), "replica")
        print(f"  step {losses[0].step}: {who} killed, {cost}; {outcome}")


def main() -> None:
    Path("paft-runs").mkdir(exist_ok=True)
    runs = Path("paft-runs", Path(tempfile.mkdtemp(prefix="demo-", dir="paft-runs")).name)
    print("Training on 3 replicas, undisturbed:", flush=True)
    calm = train(runs / "undisturbed", [])
    print("\nAgain, killing one replica and later all three:", flush=True)
    stormy = train(runs / "faults", FAULTS)
    show_costs(stormy.report)
    show_losses(calm, stormy)
    print(f"\nFor a timeline: .venv/bin/paft report {runs / 'faults'} --html report.html")
    if not (stormy.report.retried_steps and stormy.report.rollbacks):
        sys.exit("The faults did not cause both a retry and a rollback, so nothing is shown.")
    if calm.weight_hash != stormy.weight_hash:
        sys.exit("The weights DIFFER.")
    print("The weights are identical.")


if __name__ == "__main__":
    main()
