"""`job.map`: through faults in real processes, and its refusals in this one."""

import random
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import paft
from paft import checkpoint, events
from paft.goodput.accounting import account
from paft.training import maps
from tests import jobs
from tests.notes import Notes
from tests.training import rollouts

SCRIPT = rollouts.__file__


def began(run, step):
    return [each for each in run.records("began") if each["step"] == step]


def again(run, step):
    return [item for item, n in Counter(each["item"] for each in began(run, step)).items() if n > 1]


@pytest.mark.slow
def test_a_loop_ends_with_the_same_bits_through_every_kind_of_fault(tmp_path):
    (tmp_path / "alone").mkdir()
    rollouts.train(Notes(tmp_path / "alone"), 10)
    folder, common = tmp_path / "faults", {"script": SCRIPT, "replicas": 3, "steps": 10}
    faults = [
        "kill:replica=0,step=4,phase=backward",
        "kill:replica=all,step=6",
        "kill:coordinator,step=7",
    ]
    words = jobs.command(folder, inject=faults, deaths=[("item 5", 2)], preempt=8, **common)
    launcher = jobs.start(words, folder)
    (folder / "launcher").write_text(str(launcher.pid))
    run = jobs.finish(launcher, folder, 143)
    assert [again(run, step) for step in (2, 4, 8)] == [[5], [], []]
    assert [each.cause.item for each in run.losses[:2]] == [5, None]
    assert next(each for each in run.events(events.Committed) if each.step == 2).replicas == 3
    assert len(run.rollbacks) == 1
    assert "job.map gives other results" not in run.output

    run = jobs.run(folder, deaths=[("closing", 0)], **common)
    assert (folder / "died-closing-0").exists()
    assert run.hash == jobs.Run(tmp_path / "alone", 0, "").hash
    report = account(folder / "run")
    assert min(report.generating_seconds, report.parts["waiting"], report.parts["redone"]) > 0


@pytest.mark.slow
def test_sharded_replicas_agree_on_answers_that_do_not_repeat_and_no_recovery_is_refused(tmp_path):
    faults = {"deaths": [("item 5", 2)], "inject": ["kill:replica=all,step=4,phase=optimizer"]}
    options = {"flags": ["--replica-size=2"], "sharded": True, "outside": True, "steps": 5}
    run = jobs.run(tmp_path, script=SCRIPT, replicas=2, **faults, **options)
    assert again(run, 2) == [5]
    rewards = defaultdict(list)
    for each in run.records("rewards"):
        rewards[each["step"]].append(tuple(each["values"]))
    assert [len(set(rewards[step])) for step in (1, 2, 3, 4, 5)] == [1, 1, 1, 2, 1]
    assert len(rewards[2]) == 4, "the joiner's ranks get that step's results"
    assert {each.cause.kind for each in run.losses} == {"killed"}
    assert "job.map gives other results" in run.output
    assert run.hash


@pytest.mark.slow
def test_a_rollback_still_finds_state_that_only_the_function_depends_on(tmp_path):
    faults = ["kill:replica=all,step=3,phase=optimizer"]
    run = jobs.run(tmp_path, script=SCRIPT, replicas=1, inject=faults, steps=4, hidden=True, code=1)
    assert "after the rollback, microbatch 8 does not give what it gave before" in run.output


@pytest.mark.slow
def test_an_item_that_raises_on_every_replica_stops_the_job_and_is_named(tmp_path):
    run = jobs.run(tmp_path, script=SCRIPT, replicas=4, steps=4, poison=[2, 7], code=1)
    assert "step 2 failed 3 times in item 7 of job.map: ValueError: no such prompt" in run.output
    assert checkpoint.load(tmp_path / "checkpoints", 1)


PLACES = ["before the loop", "before the batches", "after the batches", "after the loop"]


def in_a_step(function, items=(0, 1), *, place=PLACES[1]):
    """The function gets the model, the job's `state`, the job, the optimizer and the item."""
    torch.manual_seed(0)
    model, state = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), {"seen": 0}
    optimizer, results = torch.optim.SGD(model.parameters(), 0.1), []

    def at(here):
        if here == place:
            results.extend(job.map(lambda x: function(model, state, job, optimizer, x), items))

    with paft.Job(model, optimizer, 1, state={"state": state}) as job:
        at("before the loop")
        for step in job.steps(1):
            at("before the batches")
            for _ in step:
                model(torch.randn(3, 2)).pow(3).sum().backward()
            at("after the batches")
            optimizer.step()
        at("after the loop")
    return results, model


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (
            lambda model, *_: nn.init.zeros_(model[0].weight),
            paft.JobError,
            "model/0.weight",
        ),
        (
            lambda model, *_: model[0].bias.data.add_(1),
            paft.JobError,
            "changed (model/0.bias|a par)",
        ),
        (lambda _, state, *more: state.update(seen=1), paft.JobError, "changed state/seen"),
        (lambda *_: {"log": object()}, TypeError, "cannot send 'result/log': a builtins.object"),
        (lambda *given: given[2].once(int), paft.JobError, "cannot call job.map, job.once"),
        (lambda *given: given[3].param_groups[0].update(lr=1), paft.JobError, "changed the lr"),
        (lambda *given: given[4]["turns"].append("hi"), paft.JobError, "changed its item"),
    ],
    ids=["weights", "their data", "state", "an object", "nested", "a setting", "its item"],
)
def test_what_a_function_may_not_do_is_refused_with_the_item(function, error, text, place):
    with pytest.raises(error, match=text) as raised:
        in_a_step(function, [{"turns": []}], place=place)
    if "a parameter" not in str(raised.value):  # outside the loop, found once the map is over
        assert raised.value.__notes__ == ["in item 0 of job.map"]


@pytest.mark.parametrize("place", PLACES)
def test_an_item_has_its_own_random_numbers_and_leaves_no_trace(place):
    def function(model, *_):
        model(inputs := torch.randn(3, 2)).sum().backward()
        model.eval().requires_grad_(False)
        torch.set_grad_enabled(False)
        return inputs[0, 0].item()

    (first, second), model = in_a_step(function, place=place)
    nothing, plain = in_a_step(function, ())
    assert first != second
    firsts = [in_a_step(function, [0], place=each)[0] for each in PLACES]
    assert [each == [first] for each in firsts] == [each == place for each in PLACES]
    assert nothing == [] and model.training
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


GLOBAL = random.Random()


def from_a_global(item):
    return next(GLOBAL.random() for _ in range(1))


class Player:
    def __init__(self, generator):
        self.generator = generator

    def play(self, item):
        return self.generator.random()


def mapped(function, state=None):
    model = nn.Linear(2, 2)
    with paft.Job(model, torch.optim.SGD(model.parameters()), 1, state=state, seed=0) as job:
        for step in job.steps(1):
            results = job.map(function, range(2))
            for _ in step:
                model(torch.ones(2)).sum().backward()
    return results


@pytest.mark.parametrize(
    "make",
    [
        lambda own: lambda _: own.random(),
        lambda own: lambda _, default=own: default.random(),
        lambda own: partial(lambda given, _: given.random(), own),
        lambda own: Player(own).play,
        lambda own: lambda _, env=SimpleNamespace(rng=own): env.rng.random(),  # noqa: B008
        lambda _: torch.no_grad()(from_a_global),
        lambda _: lambda item: from_a_global(item),
    ],
    ids=["closure", "default", "partial", "method", "attribute", "decorated", "helper"],
)
def test_a_generator_outside_the_state_gives_an_item_the_same_numbers_wherever_it_stands(make):
    before, first = GLOBAL.getstate(), mapped(make(GLOBAL))
    assert GLOBAL.getstate() == before
    GLOBAL.random()  # as on a replica that has run more steps
    assert mapped(make(GLOBAL)) == first
    assert len(set(first)) == 2


def test_generators_in_the_state_and_those_made_for_each_item_keep_their_own_seeds():
    def in_the_state(seed):
        own = torch.Generator().manual_seed(seed)
        return mapped(lambda _: torch.rand(1, generator=own).item(), {"held": {"own": own}})

    assert in_the_state(1) == in_the_state(1) != in_the_state(2)
    each, engine = [random.Random(0), random.Random(1)], random.SystemRandom()
    results = mapped(lambda item: each[item].random() + 0 * engine.random())
    assert results == [random.Random(item).random() for item in range(2)]


def test_results_keep_their_types_and_share_no_memory():
    value = {"large": torch.arange(1 << 19), 3: (torch.ones(0, 2), np.eye(2), b"x", {1.5}, None)}
    value["half"] = torch.eye(3, dtype=torch.bfloat16).T[1:]
    first, second = in_a_step(lambda *_: value)[0]
    first["large"].zero_()
    assert repr(second) == repr(value)


def test_items_that_differ_anywhere_have_other_fingerprints():
    items = [["a"], ["b"], [torch.ones(2)], [torch.zeros(2)], [{"x": np.ones(1)}], [{"x": 1}]]
    assert len({maps._fingerprint(each, exact=False) for each in items}) == len(items)
    assert maps._fingerprint([object()], exact=True) == maps._fingerprint([object()], exact=True)


def test_a_generator_that_the_script_makes_after_a_map_is_lent_to_the_steps_batches():
    model, drawn = nn.Linear(2, 2), []
    with paft.Job(model, torch.optim.SGD(model.parameters()), 2) as job:
        for step in job.steps(1):
            job.map(abs, [1])
            model.noise = random.Random(0)
            for _ in step:
                drawn.append(model.noise.random())
                model(torch.ones(2)).sum().backward()
            assert model.noise.random() == random.Random(0).random()
    assert len(set(drawn)) == 2
