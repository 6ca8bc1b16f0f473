"""How a forked process becomes ``python script.py``, or ``python -m module``."""

import atexit
import builtins
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import traceback
import types
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec
from typing import NoReturn

import msgspec

from paft.fleet.messages import PREEMPTED
from paft.fleet.worker import Raised
from paft.system.imports import Imports
from paft.text import encodable

# Real-time, so that it is no signal that a script would use, and it ends the process.
STACK_SIGNAL = signal.SIGRTMIN + 3
_LONGEST_TRACEBACK = 16_000  # characters; it must fit one packet
_BUFFERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_COMPRESSED = ("GzipFile", "BZ2File", "LZMAFile")


def run_script(argv: list[str], imports: Imports, channel: int, stacks: int) -> NoReturn:
    """Run the script as ``__main__``. An exception goes to the launcher, which shows it once."""
    pid = os.getpid()
    launcher = socket.socket(fileno=os.dup(channel))
    faulthandler.enable()
    faulthandler.register(STACK_SIGNAL, stacks, chain=True)

    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__["__builtins__"] = builtins
    sys.argv, code = argv, 0
    try:
        exec(_load(main, imports), main.__dict__)
    except SystemExit as leaving:
        if leaving.code == PREEMPTED:
            code = PREEMPTED
        elif isinstance(leaving.code, int) and leaving.code:
            leave(leaving.code)
        elif not isinstance(leaving.code, int | None):
            print(leaving.code, file=sys.stderr)
            leave(1)
    except BaseException as error:
        if os.getpid() == pid:
            with contextlib.suppress(OSError):
                launcher.send(msgspec.json.encode(_describe(error)))
        else:
            traceback.print_exc()
        leave(1)
    _shut_down(main, code)  # here, as the exception would keep the script's frames and files open


def _load(main: types.ModuleType, imports: Imports) -> types.CodeType:
    """Give ``main`` the attributes that Python would, and return its code."""
    if not imports.sources.place("module"):
        path = imports.sources.place("path")
        main.__dict__.update(__file__=path, __loader__=SourceFileLoader("__main__", path))
        return imports.script()
    del sys.argv[1]  # the module's name, after -m
    spec = imports.main_module()
    main.__dict__.update(vars(module_from_spec(spec)), __name__="__main__")
    sys.argv[0] = spec.origin or spec.name
    code: types.CodeType = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    return code


def leave(code: int) -> NoReturn:
    """Exit now: a peer that waits for this process must not wait for its threads too."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


def _describe(error: BaseException) -> Raised:
    frames, whole = error.__traceback__, ""
    ours = run_script, _load, Imports.script, Imports.main_module
    while frames and any(frames.tb_frame.f_code is function.__code__ for function in ours):
        frames = frames.tb_next
    with contextlib.suppress(MemoryError):
        whole = "".join(traceback.format_exception(type(error), error, frames))
    message = error.msg if isinstance(error, SyntaxError) else str(error)
    if type(error).__name__ == "BdbQuit":
        message = "the debugger has quit; it gets input only under `paft run --debug`"
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    return Raised(encodable(text[:2000]), encodable(whole[-_LONGEST_TRACEBACK:]))


def _shut_down(main: types.ModuleType, code: int) -> NoReturn:
    # Python's own shutdown would take torch apart too, which copies every page that this process
    # shares with the fork server. So do the part that a script can observe.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for name, value in reversed(list(main.__dict__.items())):
        if not isinstance(value, types.ModuleType) and not name.startswith("__"):
            main.__dict__[name] = value = None
    gc.collect()
    _finish_files()
    leave(code)


def _finish_files() -> None:
    """Flush the files that modules still hold, and close compressed ones to complete them."""
    survivors = gc.get_objects()
    flushes = [each.flush for each in survivors if issubclass(type(each), _BUFFERS)]
    closes = [each.close for each in survivors if type(each).__name__ in _COMPRESSED]
    for finish in (*flushes, *closes, *flushes):
        with contextlib.suppress(Exception):
            finish()
    ctypes.CDLL(None).fflush(None)
