"""A training process's children outlive a stranger's signal, and still obey their parent."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from paft.system.stop_signals import STOP_SIGNALS
from tests.launch.launches import is_alive, until

PARENT = """
import json, multiprocessing, os, signal, subprocess, sys, time
from paft.system import children

def idle(ready):
    ready.send(None)
    time.sleep(600)

def handles(ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    idle(ready)

def ends_its_own(ready):
    program = subprocess.Popen(["sleep", "600"])
    program.terminate()
    child = start(idle)
    child.terminate()
    child.join()
    sys.exit(8 if program.wait() == child.exitcode == -signal.SIGTERM else 1)

def start(target, waits=True):
    ours, theirs = context.Pipe()
    child = context.Process(target=target, args=(theirs,))
    child.start()
    if waits:
        ours.recv()
    return child

context = multiprocessing.get_context(sys.argv[1])
if __name__ == "__main__":
    children.shield()
    pool = context.Pool(2)
    started = [start(idle), start(handles), start(ends_its_own, waits=False)]
    started[2].join()
    left = start(idle)
    print(json.dumps([started[1].pid, left.pid]), flush=True)
    input()
    started[1].join()
    sums = pool.map(abs, range(-4, 0), 1)
    pool.terminate()
    started[0].terminate()
    started[0].join()
    print(json.dumps([sums, [each.exitcode for each in started], left.is_alive()]), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_outlive_a_strangers_signal_but_not_their_parent(tmp_path, method):
    (tmp_path / "parent.py").write_text(PARENT)
    words, pipe = [sys.executable, tmp_path / "parent.py", method], subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True) as parent:
        handles, left = json.loads(parent.stdout.readline())
        family = psutil.Process(parent.pid).children(recursive=True)
        try:
            assert left in [each.pid for each in family]
            for each in family:
                for number in [signal.SIGTERM] if each.pid == handles else STOP_SIGNALS:
                    each.send_signal(number)
            print(file=parent.stdin, flush=True)
            assert json.loads(parent.stdout.readline()) == [[4, 3, 2, 1], [-15, 7, 8], True]
            until(lambda: not any(map(is_alive, family)))
        finally:
            for each in filter(is_alive, family):
                each.kill()
            parent.kill()


STOPPED = """
import multiprocessing, os, signal, subprocess, sys, time, psutil
from paft.system import children

if __name__ == "__main__":
    children.shield()
    child = multiprocessing.get_context(sys.argv[1]).Process(target=time.sleep, args=(60,))
    child.start()
    os.kill(child.pid, signal.SIGSTOP)
    while psutil.Process(child.pid).status() != psutil.STATUS_STOPPED:
        os.sched_yield()
    subprocess.run(["sh", "-c", f"kill -TERM {child.pid}"], check=True)
    child.terminate()
    os.kill(child.pid, signal.SIGCONT)
    child.join()
    print(child.exitcode)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_strangers_signal_that_is_still_pending_does_not_hide_the_parents(tmp_path, method):
    (tmp_path / "parent.py").write_text(STOPPED)
    assert subprocess.check_output([sys.executable, tmp_path / "parent.py", method]) == b"-15\n"
