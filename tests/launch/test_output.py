"""A launcher whose streams are closed, or are not read."""

import os
import pty
import signal
import subprocess
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from paft import events
from paft.fleet.worker import WorkerSpec
from paft.launch import output
from paft.launch.loop import Loop
from paft.launch.workers.worker import Worker
from tests.launch.launches import PAFT, PATIENCE, scratch_of, until

RUN = [*PAFT, "run", "--run-dir", "run"]


@pytest.mark.slow
def test_a_launch_with_every_stream_closed_runs_and_keeps_its_logs(folder):
    folder.write("loud.py", "print('preloaded')")
    folder.write("train.py", "import sys; print('out', sys.stdin.read())")
    words = [*RUN, "--preload", "loud", "train.py"]
    assert subprocess.call(words, cwd=folder.path, preexec_fn=lambda: os.closerange(0, 3)) == 0
    assert (folder.run_dir / "workers/replica0-life1-rank0.log").read_text() == "out \n"


@pytest.mark.slow
def test_richs_bars_move_on_a_terminal_and_not_in_a_file(folder):
    folder.write("train.py", "import rich; print('moves', rich.get_console().is_interactive)")
    near, far = pty.openpty()
    with os.fdopen(near, "rb", 0) as terminal, os.fdopen(far, "wb", 0) as screen:
        options = {"cwd": folder.path, "env": os.environ | {"TERM": "xterm"}}
        assert subprocess.call([*RUN, "train.py"], stdout=screen, **options) == 0
        assert terminal.readline() == b"moves True\r\n"
    assert subprocess.check_output([*RUN, "train.py"], **options) == b"moves False\n"


def test_a_workers_log_keeps_a_line_whole_and_loses_no_open_one():
    logged, spec = bytearray(), WorkerSpec(1, 0, 0, 1, False, "", "", "")
    logs = SimpleNamespace(append=lambda _, data: logged.extend(data))
    with closing(Loop()) as loop, ExitStack() as undo:
        worker = Worker(spec, logs, loop, None)
        worker.prepare(undo, undo.enter_context(Path(os.devnull).open()).fileno(), None)
        out, err, *_ = worker._far
        for stream, data in (out, b"loss"), (err, b"a warning\n"), (out, b" 2\nend"), (err, b"!"):
            os.write(stream, data)
            worker._read()
        worker.drain()
    assert logged == b"loss 2\na warning\nend!"


def test_the_stack_of_nccls_watchdog_is_left_out_and_no_other():
    frames = b"Exception raised from check at x.cpp:1:\nframe #0: c10::Error\nframe #12: clone\n"
    said = b"[E1231 ProcessGroupNCCL.cpp:1] remote process exited\n"
    assert output.without_nccl_stack(said + frames + b"mine\n") == said + b"mine\n"
    assert output.without_nccl_stack(frames) == frames


def test_the_launchers_lines_begin_on_a_line_of_their_own(capfd):
    with closing(Loop()) as loop:
        terminal = output.Terminal(loop)
        terminal.pass_through("rank", output.STDERR, b"50%|##  |")
        terminal.say("one")
        terminal.say("two")
        terminal.close(lambda: True)
    assert capfd.readouterr().err == "50%|##  |\npaft: one\npaft: two\n"


def test_an_unbuffered_print_is_not_cut_by_the_launcher(capfd):
    with closing(Loop()) as loop:
        terminal = output.Terminal(loop)
        terminal.pass_through("rank", output.STDERR, b"weights")
        terminal.say("finished")
        terminal.show_once("last words")
        terminal.pass_through("rank", output.STDERR, b" [1]\nloss")
        terminal.pass_through("rank", output.STDERR, b" 2\n")
        terminal.close(lambda: True)
    assert capfd.readouterr().err == "weights [1]\npaft: finished\nlast words\nloss 2\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_reader(folder, number):
    folder.write("loud.py", "print('x' * 1_000_000)")
    folder.write("train.py", "")
    words = [*RUN, "--grace", "0.1", "--preload", "loud", "train.py"]
    with subprocess.Popen(words, cwd=folder.path, stdout=subprocess.PIPE) as launcher:
        until(lambda: folder.logged(events.RunEnded, exit_code=0))
        until(lambda: not scratch_of(launcher))  # all else is over
        assert launcher.poll() is None
        launcher.send_signal(number)
        assert launcher.wait(PATIENCE) == 0


def test_output_that_nobody_takes_is_bounded_and_a_failed_write_stops_no_other(monkeypatch):
    monkeypatch.setattr(output, "MOST_WAITING", 2500)
    reading, written = threading.Event(), []

    def write(where, data):
        reading.wait()
        if where == "broken":
            raise MemoryError
        written.append(data)

    spool = output.Spool("test", write)
    for where in "broken", *["out"] * 5:
        spool.put(where, b"x" * 1000)
    reading.set()
    until(lambda: len(written) == 2)
    spool.put("out", b"next")
    spool.close(lambda: True)
    assert written[2].startswith(b"\npaft: 3000 bytes were dropped")
    assert written[2].endswith(b"next")
