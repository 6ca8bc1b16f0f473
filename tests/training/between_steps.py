"""Scripts that call `job.once` or leave their loops, each switched on by its name."""

import copy
import json
import os
import secrets
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import paft
from paft import events
from paft.training import task
from tests.jobs import Run
from tests.notes import Notes, fingerprint
from tests.training.loops import fit, network, table


def make(**options):
    model, optimizer = network()
    data = paft.Batches(table(48), batch_size=12, microbatch_size=2)
    return model, optimizer, paft.Job(model, optimizer, data, exact=True, **options)


def until(condition):
    while not condition():
        time.sleep(0.01)


def drawing(note, job):
    """Calls `once` for a result that no two calls share, and notes who made and who got it."""

    def draw(name, floats=0):
        def function():
            if not int(os.environ["RANK"]):
                note("ran", name=name)
            return {"token": secrets.token_hex(4), "weights": torch.rand(floats) + os.getpid()}

        got = job.once(function)
        note("got", name=name, value=[got["token"], got["weights"].double().sum().item()])

    return draw


def late(note):
    """The last replica comes to all calls after their maker and the coordinator have died."""
    (model, optimizer, job), run = make(), Run(note.folder, 0, "")
    draw, is_late = drawing(note, job), os.environ["PAFT_REPLICA"] == "2"
    with job:
        draw("before")
        draw("large before", 10_000)
        logger = job.once(lambda: job.once(object))
        assert (logger is not None) == job.is_leader
        for step in job.steps(5):
            fit(step, model, optimizer)
            if step.number == 2:
                if is_late:
                    until(lambda: len(run.events(events.CoordinatorStarted)) == 2)
                for number in range(40):
                    draw(f"call {number}", 1000 * (number % 2))
                draw("large", 18_000_000)
                if job.is_leader:
                    until(lambda: sum(each["name"] == "large" for each in run.records("got")) == 2)
                    note.may_die("passed", 2)
                if not is_late:
                    until(lambda: run.losses)
        note("held", tasks=sum(not claim.lasting for claim in task.SHELF.claims()))
        draw("after")
        if is_late:
            until(lambda: sum(each["name"] == "large after" for each in run.records("got")) == 2)
        draw("large after", 10_000)
    note("end", hash=fingerprint(model))


def sharded(note):
    """Replicas of several ranks, and more figures than a message carries."""
    dist.init_process_group("gloo")
    model, optimizer = network()
    model = torch.nn.parallel.DistributedDataParallel(model)
    with paft.Job(
        model, optimizer, paft.Batches(table(48), batch_size=8, microbatch_size=2)
    ) as job:
        draw = drawing(note, job)
        draw("before", 10_000)
        for step in job.steps(9):
            fit(step, model, optimizer)
            draw(f"step {step.number}", 1_000_000)
            evaluation = job.evaluate(range(12), microbatch_size=1)
            for batch in evaluation:
                evaluation.record(**{f"m{at}": at + batch for at in range(task.INLINE_BYTES)})
            assert evaluation.metrics == {f"m{at}": at + 5.5 for at in range(task.INLINE_BYTES)}
            if step.number == 2:
                break
        draw("after", 10_000)
    with paft.Job(model, optimizer, 2, checkpoint_dir=note.folder / "second") as job:
        for step in job.steps(9):
            for _ in step:
                model(torch.ones(4)).sum().backward()
            if job.is_leader and step.number == 3:
                break
        job.once(lambda: torch.nn.init.zeros_(model.module[0].weight))


def preempted(note):
    """A handler calls `once` after an error in a batch, and when the job is told to end."""
    model, optimizer, job = make(checkpoint_dir=note.folder / "checkpoints")
    with job:
        try:
            for step in job.steps(10**6):
                for inputs, _ in step:
                    if not job.is_leader and not Run(note.folder, 0, "").records("handled"):
                        raise ValueError
                    model(inputs).sum().backward()
                optimizer.step()
        finally:
            note("handled", got=job.once(lambda: "called"))


def endings(note):
    """One job for each way in which some replicas leave a loop that the others go on with."""
    replica = int(os.environ["PAFT_REPLICA"])
    for name, breaks in {"leader": {0: 3}, "other": {1: 3}, "in turn": {1: 3, 0: 4}}.items():
        model, optimizer, job = make(checkpoint_dir=note.folder / name)
        best = None  # as it stays in a restarted replica, which takes no step of this job
        with job:
            for step in job.steps(9):
                fit(step, model, optimizer)
                if step.number == 1:
                    best = copy.deepcopy(model.state_dict())
                if job.is_leader:
                    note("led", name=name, step=step.number)
                if step.number == breaks.get(replica):
                    break
            if best and replica in breaks:
                model.load_state_dict(best)
            elif best:
                job.once(lambda: note("ran", name=f"no break, {name}"))  # noqa: B023
            drawing(note, job)(name)
        note("end", name=name, hash=fingerprint(model), leads=job.is_leader)

    for name, first in ("known call", 1), ("new call", 4):
        model, optimizer, job = make()
        with job:
            for step in job.steps(9):
                fit(step, model, optimizer)
                if step.number >= first:
                    rate = job.once(lambda: note("ran", name=f"{name} {step.number}") or 0.1)  # noqa: B023
                    optimizer.param_groups[0]["lr"] = 0.5 * rate
                    note("went on", name=name, step=step.number)
                if job.is_leader and step.number == 3:
                    job.stop()
        note("end", name=name, hash=fingerprint(model), leads=job.is_leader)

    model, optimizer, job = make(checkpoint_dir=note.folder / "lost")
    with job:
        for step in job.steps(9):
            fit(step, model, optimizer)
            if step.number == 3:
                break
        torch.nn.init.zeros_(model[0].weight)
        if job.is_leader:
            note.may_die("broken", 3)


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    globals()[options["name"]](Notes(Path(options["folder"]), options.get("deaths", ())))
