"""What a run is called. The run directory keeps that from one launch to the next."""

import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from paft.fleet.worker import STAMP, RunNames

FILE = "run.json"


class _Kept(msgspec.Struct):
    names: RunNames
    unfinished: tuple[str, ...] | None  # the command, until it has ended well


def propose(run_dir: Path | None, command: tuple[str, ...]) -> RunNames:
    """The names that hold, if this launcher is the first that the supervisor hears."""
    new, folder = f"{time.strftime(STAMP)}-{secrets.token_hex(3)}", str(run_dir or "")
    with suppress(OSError, msgspec.DecodeError):
        if run_dir:
            kept = msgspec.json.decode((run_dir / FILE).read_bytes(), type=_Kept)
            goes_on = kept.unfinished == command
            return RunNames(kept.names.id, kept.names.experiment if goes_on else new, folder)
    return RunNames(new, new, folder)


def keep(run_dir: Path, names: RunNames, unfinished: tuple[str, ...] | None) -> None:
    draft = run_dir / f".{FILE}.{secrets.token_hex(4)}"
    with suppress(OSError):  # the job does not depend on it
        try:
            draft.write_bytes(msgspec.json.encode(_Kept(names, unfinished)))
            draft.replace(run_dir / FILE)
        finally:
            draft.unlink(missing_ok=True)
