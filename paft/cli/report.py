"""``paft report``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.options import AsJson, Etcd, JobName, RunDir
from paft.cli.runs import named_run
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
