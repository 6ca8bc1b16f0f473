import subprocess
import sys
import textwrap

import pytest

from paft.system import threads
from paft.system.shortage import is_shortage
from tests import jobs


def run(code):
    code = f"from paft.system import threads\n{textwrap.dedent(code)}"
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=jobs.environment(), capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize("error", [MemoryError(), SystemExit(0), KeyboardInterrupt()], ids=repr)
def test_any_exception_reaches_the_threads_owner(error):
    def fail():
        raise error

    failures = []
    threads.start("paft-test", fail, failures.append).join()
    assert [failure.__cause__ for failure in failures] == [error]
    assert f"paft-test failed: {type(error).__name__}" in str(failures[0])


@pytest.mark.parametrize("owner", ["None", "lambda error: [][0]"])
def test_a_failure_that_nobody_can_take_ends_the_process(owner):
    done = run(f"threads.start('paft-test', lambda: 1 / 0, {owner}).join()")
    assert (done.returncode, "ZeroDivisionError" in done.stderr) == (1, True)


def test_a_thread_with_a_cached_stack_and_no_other_memory_is_refused_and_not_waited_for():
    done = run("""
        import os, psutil, resource
        threads.start("first", int).join()
        while len(os.listdir("/proc/self/task")) > 1:
            pass
        size = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (size - (1 << 20), -1))
        try:
            threads.start("second", int)
        except threads.ThreadError as error:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
            print(error)
    """)
    assert "the thread second failed" in done.stdout
    assert is_shortage(done.stdout)


def test_a_full_gpu_is_the_scripts_fault_and_no_passing_shortage():
    assert not is_shortage("OutOfMemoryError: CUDA out of memory")
