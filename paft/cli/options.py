"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from paft.cli.numbers import count, positive_count
from paft.fleet.topology.platforms import PLATFORMS

RunDir = Annotated[Path | None, typer.Argument(help="The run directory of a `paft run`.")]
Etcd = Annotated[
    str | None, typer.Option(metavar="HOST:PORT,...", help="In place of a run directory.")
]
JobName = Annotated[str | None, typer.Option(metavar="NAME", help="The job's name in etcd.")]
Replicas = Annotated[
    int | None,
    typer.Option(
        parser=positive_count, metavar="R", help="Replicas in the job.", show_default="one a rack"
    ),
]
Spares = Annotated[
    int, typer.Option(parser=count, metavar="K", help="How many of a rack's 72 slots are spares.")
]
ReserveRacks = Annotated[
    int | None,
    typer.Option(parser=count, metavar="N", help="Racks in reserve.", show_default="2% more"),
]
PlatformName = Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(PLATFORMS)}.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def at_least(least: int, text: str) -> Any:
    return typer.Option(help=text, min=least, metavar="N")
