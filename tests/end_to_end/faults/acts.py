"""Runs inside the training script, and does there what a test has asked for with a file."""

import ctypes
import json
import os
import signal
import threading
import time
from types import SimpleNamespace

from paft.protocol.member import Member

HOOKS = {
    place: f"from tests.end_to_end.faults import acts; acts.visit({place!r}, globals())"
    for place in ("start", "batch", "body")
}
PACE = 0.06  # seconds of sleep a step, so that a job which waits for its test costs little


def visit(place, names):
    script = SimpleNamespace(**names)
    folder = script.folder
    request = folder / f"{place}-{script.replica}.act"
    if request.exists():
        act, arguments = json.loads(request.read_text())
        if act != "crash":
            request.unlink()
        script.note("act", act=act)
        globals()[act](script, *arguments)
        script.note("acted", act=act)
    if place == "body":
        while (folder / f"gate-{script.step.number}").exists():
            script.note("gate", step=script.step.number)
            with script.job.allow(300):
                time.sleep(0.1)
        if (folder / "stop").exists():
            script.job.stop()
        time.sleep(PACE)


def die(script):
    os.kill(os.getpid(), signal.SIGKILL)


def crash(script):
    """Unlike the others, this happens every time."""
    raise OSError("this replica's data is not mounted")


def hang_for_ever(script):
    threading.Event().wait()


def hang_the_gpu(script):
    """Calls to a GPU return at once, so the host first waits where paft reads a result."""

    class OnDevice:
        def __float__(self):
            threading.Event().wait()

    script.step.record(loss=OnDevice())


def hold_the_gil(script, seconds):
    ctypes.PyDLL(None).sleep(seconds)


def dawdle(script, seconds):
    time.sleep(seconds)


def evaluate(script, seconds):
    with script.job.allow(300):
        time.sleep(seconds)


def slow_down(script, seconds):
    script.options.pause = seconds


def miss_the_commit(script, epoch):
    """Lose every message from that epoch's coordinator, from the middle of a step."""
    hear = Member.hear
    Member.hear = lambda member, order: hear(member, order) if order.epoch > epoch else []
    script.note("deaf", step=script.step.number)
