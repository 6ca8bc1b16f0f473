"""``paft status``."""

import json
from typing import Annotated

import typer

from paft.cli.options import Etcd, JobName, RunDir
from paft.cli.runs import named_run
from paft.cli.terminal import tell


def status(
    run_dir: RunDir = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one object a line.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it up to date until the run ends.")
    ] = False,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Show a run's step, its replicas and a map of its racks."""
    import msgspec
    from rich.console import Console
    from rich.live import Live

    from paft.goodput.log import open_run
    from paft.goodput.status import StatusReader
    from paft.goodput.views.rackmap import draw_status

    with named_run(run_dir, etcd, job) as named:
        run = StatusReader(open_run(named, tell))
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
