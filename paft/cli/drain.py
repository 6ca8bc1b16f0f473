"""``paft drain``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.options import Etcd, JobName
from paft.cli.runs import named_run
from paft.cli.terminal import refuse


def drain(
    run_dir: Annotated[Path | None, typer.Argument(help="The run directory of a live job.")] = None,
    places: Annotated[
        list[str] | None,
        typer.Argument(help="Slots, such as 0/3, or racks, such as 0.", metavar="[SLOT|RACK]..."),
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Give them back. Retired slots get another check.")
    ] = False,
    command: Annotated[
        str | None,
        typer.Option(
            "--exec",
            metavar="COMMAND",
            help="A rolling upgrade: drain each in turn (by default every rack), run this with "
            "$PAFT_RACK set, and give it back.",
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for work to move.")
    ] = 600,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Move work off slots or racks at a step boundary, with no retry and no lost work."""
    from paft.control.addresses import AddressError
    from paft.launch.draining import Drainer
    from paft.launch.requests import RequestError

    if etcd and run_dir:
        run_dir, places = None, [str(run_dir), *(places or ())]
    if undo and command:
        refuse("--undo and --exec do not go together; give one of them.")
    if not places and not command:
        refuse("name a slot, such as 0/3, or a rack, such as 0.")
    with named_run(run_dir, etcd, job) as named:
        try:
            drainer = Drainer(named, timeout)
            if command:
                drainer.upgrade(places or [], command, typer.echo)
            elif undo:
                drainer.undo(*places or ())
            else:
                drainer.drain(*places or ())
        except (AddressError, RequestError) as error:
            refuse(error, 1)
    if places and not command:
        typer.echo(f"{'back in use' if undo else 'drained'}: {', '.join(places)}")
