"""Rewards that do not follow from the completions alone."""

import json
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import paft
from paft import events
from tests import jobs
from tests.integrations import rl
from tests.integrations.test_trl import EVALUATES, launch
from tests.notes import fingerprint

SERVER = jobs.ROOT / "tests" / "integrations" / "reward_server.py"


@contextmanager
def reward_server(served):
    """It is started again once, when it has died."""

    def run():
        for _ in range(2):
            words = [sys.executable, SERVER, str(listener.fileno()), served]
            processes.append(subprocess.Popen(words, pass_fds=[listener.fileno()]))
            if ended.is_set() or processes[-1].wait() != -signal.SIGKILL:
                break

    processes, ended = [], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=run)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            ended.set()
            processes[-1].terminate()
            thread.join()
    assert len(processes) == 2


@pytest.mark.slow
def test_with_a_server_that_answers_at_random_each_rollout_is_used_once_by_all(tmp_path):
    options = {"max_steps": 9, "logging_steps": 1, "gradient_accumulation_steps": 2}
    job, served = {"exact": True, "snapshot_every": 1}, tmp_path / "served"
    rl.make(tmp_path / "first", **options)  # which saves the model that all begin with
    with reward_server(served) as port:
        run = launch(
            tmp_path / "faults",
            ["--min-replicas", "2"],
            replicas=2,
            inject=["kill:replica=all,step=8"],
            job=job,
            server=port,
            **options | EVALUATES,
        )
    assert run.rollbacks and run.events(events.Healed) and len(run.losses) == 3
    assert run.output.count("no replay can check this recovery") == 1
    first, second = ((each["hash"], each["logs"]) for each in run.records("end"))
    assert first == second
    # The logged rewards, each given once to one undisturbed process, lead to the same weights.
    used = {each["step"]: each["rewards"] for each in run.records("scored")}
    answers = [tuple(used[step][at : at + 4]) for step in range(1, 10) for at in (0, 4)]
    assert len(set(answers)) == 18
    assert set(answers) < {tuple(json.loads(line)) for line in served.read_text().splitlines()}
    again = rl.make(tmp_path / "again", job=job | {"microbatches": 4}, server=port, **options)
    again.reward_funcs[0] = lambda **_: answers.pop(0)
    again.train()
    assert not answers
    assert fingerprint(again.model) == first[0]


def test_a_reward_that_keeps_a_statistic_of_its_own_is_refused(tmp_path):
    class Centred:
        def __init__(self):
            self.seen = []

        def __call__(self, completion_ids, **_):
            self.seen += map(len, completion_ids)
            return [len(ids) - sum(self.seen) / len(self.seen) for ids in completion_ids]

    trainer = rl.make(tmp_path / "run", job={}, gradient_accumulation_steps=2)
    trainer.reward_funcs[0] = Centred()
    with pytest.raises(paft.JobError, match=r"has changed trainer\.reward_funcs"):
        trainer.train()
