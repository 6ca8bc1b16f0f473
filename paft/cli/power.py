"""``paft power``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.options import Etcd, JobName
from paft.cli.runs import named_run
from paft.cli.terminal import refuse
from paft.timing import CUDA_PATIENCE


def power(
    run_dir: Annotated[Path | None, typer.Argument(help="The run directory of a live job.")] = None,
    limit: Annotated[
        str | None, typer.Argument(help="Such as 80kW, 70% of the rated power, or off.")
    ] = None,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Change the ceiling on the power that a live job's devices draw."""
    from paft.fleet.messages import PowerAnswer, SetPower
    from paft.launch.requests import RequestError, Requests
    from paft.power.ceiling import PowerError, parse

    if etcd and run_dir and limit is None:
        run_dir, limit = None, str(run_dir)
    if limit is None:
        refuse("give the run and a limit, as in `paft power RUN_DIR 70%`.")
    try:
        request = SetPower(parse(limit))
    except PowerError as error:
        refuse(error)
    with named_run(run_dir, etcd, job) as named:
        try:
            answer = Requests(named).until(
                request, PowerAnswer, lambda answer: bool(answer.text), 2 * CUDA_PATIENCE
            )
        except RequestError as error:
            refuse(error, 1)
    if not answer:
        refuse("not every host has read its devices, and the ceiling is unchanged; try again.", 1)
    typer.echo(answer.text)
