"""The workload under paft, one step for each byte that it is sent. Its argument: `audit_every`.

What its stamps call `busy` is the time that the screen took.
"""

import os
import sys

import paft
from paft.training.measuring import Measuring
from scripts.benchmarks import workload
from scripts.benchmarks.workload import FOLDER, WORK


def main() -> None:
    model = workload.make_model()
    optimizer = workload.make_optimizer(model)
    recorder = workload.Recorder(replica := int(os.environ["PAFT_REPLICA"]))
    Measuring.end_batch = recorder.microbatch()(Measuring.end_batch)  # type: ignore[method-assign]
    gate, every = os.open(FOLDER / f"gate{replica}", os.O_RDONLY), int(sys.argv[1]) or None
    with paft.Job(model, optimizer, WORK.microbatches, exact=True, audit_every=every) as job:
        for step in job.steps(10**9):
            os.read(gate, 1)
            for microbatch in step:
                workload.loss_of(model, microbatch).backward()
            optimizer.step()
            recorder.commit(step.number)


if __name__ == "__main__":
    main()
