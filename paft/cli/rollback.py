"""``paft rollback``."""

import secrets
from typing import Annotated

import typer

from paft.cli.options import Etcd, JobName, RunDir
from paft.cli.runs import named_run
from paft.cli.terminal import refuse
from paft.text import counted

_MOST = 10**15


def rollback(
    to: Annotated[
        int,
        typer.Option(
            min=0, max=_MOST, metavar="STEP", help="Use the newest kept state at or before it."
        ),
    ],
    run_dir: RunDir = None,
    skip: Annotated[
        int, typer.Option(min=0, max=_MOST, metavar="N", help="Leave out N steps' worth of data.")
    ] = 0,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for an answer.")
    ] = 600,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Take a live job back to a kept state, as after a loss spike."""
    from paft.fleet.messages import AskRollBack, RollingBack
    from paft.launch.requests import RequestError, Requests

    request = AskRollBack(secrets.token_hex(8), to, skip)
    with named_run(run_dir, etcd, job) as named:
        try:
            answer = Requests(named).until(
                request, RollingBack, lambda answer: answer.step is not None, timeout
            )
        except RequestError as error:
            refuse(error, 1)
    if not answer:
        refuse(
            f"the job has not answered in {timeout:g} s. The request stands, and `paft status` "
            "shows when it is carried out.",
            1,
        )
    skipping = f", and skipping the data of {counted(skip, 'step')}" if skip else ""
    typer.echo(f"rolling back to step {answer.step}{skipping}")
