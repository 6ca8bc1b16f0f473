"""The commands that read a run's log: ``paft status`` and ``paft report``."""

import json
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from paft.cli.options import AsJson, Etcd, JobName, RunDir, named_run
from paft.cli.terminal import print_json, refuse, tell


def report(
    run_dir: RunDir = None,
    as_json: AsJson = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a page with a timeline per replica."),
    ] = None,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Account for a run's time: its goodput, and what each interruption cost."""
    from rich.console import Console, Group

    from paft.events import LOG_NAME
    from paft.goodput.accounting import account
    from paft.goodput.log import open_run
    from paft.goodput.views.page import draw_page
    from paft.goodput.views.tables import draw_report

    with named_run(run_dir, etcd, job) as named:
        accounts = account(store := open_run(named, tell))
        name = str(run_dir.resolve()).removesuffix(f"/{LOG_NAME}") if run_dir else job or ""
        name = Path(name).name
        page = html and draw_page(accounts, store, name)
    if html and page:
        try:
            html.write_text(page, encoding="utf-8")
        except OSError as error:
            refuse(f"cannot write {html}: {error.strerror}; give another --html.")
    if as_json:
        print_json(accounts)
    else:
        Console().print(Group(*draw_report(accounts)))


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
    """Show a run's step, its replicas and a map of its racks. Exits with 1 if it has failed."""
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
    if look.state in ("failed", "crashed"):
        raise typer.Exit(1)
