"""``paft status``."""

import json
from typing import Annotated

import typer

from paft.cli.options import RunDir
from paft.cli.terminal import refuse


def status(
    run_dir: RunDir,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one object a line.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until the run ends.")
    ] = False,
) -> None:
    """Show a run's step, its replicas and a map of its racks."""
    import msgspec
    from rich.console import Console
    from rich.live import Live

    from paft.goodput.log import NoRunError, find_run
    from paft.goodput.status import StatusReader
    from paft.goodput.views.rackmap import draw_status

    try:
        run = StatusReader(find_run(run_dir))
    except NoRunError as error:
        refuse(error)
    console = Console()
    looks = run.watch() if watch else [run.look()]
    if as_json:
        for look in looks:
            typer.echo(json.dumps(msgspec.to_builtins(look), indent=None if watch else 2))
    elif watch and console.is_interactive:
        with Live(console=console, auto_refresh=False) as screen:
            for look in looks:
                screen.update(draw_status(look), refresh=True)
    else:
        for look in looks:
            console.print(draw_status(look), soft_wrap=True, end="\n\n" if watch else "\n")
