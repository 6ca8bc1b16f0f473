"""``paft report``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.options import AsJson, RunDir
from paft.cli.terminal import print_json, refuse


def report(
    run_dir: RunDir,
    as_json: AsJson = False,
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a page with a timeline per replica."),
    ] = None,
) -> None:
    """Account for a run's time: its goodput, and what each interruption cost."""
    from rich.console import Console, Group

    from paft.goodput.accounting import account
    from paft.goodput.log import NoRunError, find_run
    from paft.goodput.views.page import draw_page
    from paft.goodput.views.tables import draw_report

    try:
        run_dir = find_run(run_dir)
    except NoRunError as error:
        refuse(error)
    accounts = account(run_dir)
    if html is not None:
        try:
            html.write_text(draw_page(accounts, run_dir), encoding="utf-8")
        except OSError as error:
            refuse(f"cannot write {html}: {error.strerror}; give another --html.")
    if as_json:
        print_json(accounts)
    else:
        Console().print(Group(*draw_report(accounts)))
