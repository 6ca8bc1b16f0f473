"""What a run is called. The run directory keeps that from one launch to the next."""

import secrets
import shlex
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from paft.fleet.worker import STAMP, RunNames

FILE = "run.json"


class _Kept(msgspec.Struct):
    names: RunNames
    experiments: dict[str, str] = {}  # by command, until that has ended well


def propose(run_dir: Path | None, command: tuple[str, ...]) -> RunNames:
    """The names that hold, if this launcher is the first that the supervisor hears."""
    new, folder = f"{time.strftime(STAMP)}-{secrets.token_hex(3)}", str(run_dir or "")
    if run_dir and (kept := _read(run_dir)):
        return RunNames(kept.names.id, kept.experiments.get(_key(command), new), folder)
    return RunNames(new, new, folder)


def keep(run_dir: Path, names: RunNames, command: tuple[str, ...], *, finished: bool) -> None:
    experiments = kept.experiments if (kept := _read(run_dir)) else {}
    experiments[_key(command)] = names.experiment
    if finished:
        del experiments[_key(command)]
    draft = run_dir / f".{FILE}.{secrets.token_hex(4)}"
    with suppress(OSError):  # the job does not depend on it
        try:
            draft.write_bytes(msgspec.json.encode(_Kept(names, experiments)))
            draft.replace(run_dir / FILE)
        finally:
            draft.unlink(missing_ok=True)


def _read(run_dir: Path) -> _Kept | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((run_dir / FILE).read_bytes(), type=_Kept)
    return None


def _key(command: tuple[str, ...]) -> str:
    """The same for any order of the ``name=value`` words at its end."""
    start = 1 + max((at for at, word in enumerate(command) if "=" not in word), default=0)
    overrides = sorted(command[start:], key=lambda word: word.partition("=")[0].lstrip("+~"))
    return shlex.join((*command[:start], *overrides))
