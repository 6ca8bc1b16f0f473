"""``paft coordinator``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.terminal import refuse


def coordinator(
    run_dir: Annotated[Path, typer.Argument(help="For the event log and the coordinator's state.")],
    address: Annotated[
        str, typer.Option(help="Where to listen.", metavar="HOST:PORT")
    ] = "127.0.0.1:0",
) -> None:
    """Run a job's coordinator apart from its launchers, or take over from one that died."""
    from paft.control.addresses import AddressError
    from paft.control.service import serve
    from paft.control.store.files import RunFolder
    from paft.control.store.interface import Claim
    from paft.launch.options import LaunchError
    from paft.launch.run_dir import create

    try:
        ended = serve(Claim(0, address), RunFolder(create(run_dir)), typer.echo)
    except (AddressError, LaunchError) as error:
        refuse(error)
    if not ended:
        refuse("another coordinator has taken this run over", 1)
