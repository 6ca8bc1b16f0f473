"""Finds the run that a command's arguments name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from paft.cli.terminal import refuse

if TYPE_CHECKING:
    from paft.control.store import EtcdJob


@contextmanager
def named_run(
    run_dir: Path | None, etcd: str | None, job: str | None
) -> "Iterator[Path | EtcdJob]":
    """A failure to read it, in the block, ends the command."""
    from paft.control.addresses import AddressError
    from paft.goodput.log import NoRunError
    from paft.launch.hosting import etcd_job
    from paft.launch.options import LaunchError

    if bool(etcd) != bool(job) or bool(etcd) == bool(run_dir):
        refuse("give a run directory, or else both --etcd and --job.")
    try:
        yield run_dir or etcd_job(etcd or "", job or "")
    except (AddressError, LaunchError, NoRunError) as error:
        refuse(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        refuse(f"cannot read the run: {error.strerror}.", 1)
