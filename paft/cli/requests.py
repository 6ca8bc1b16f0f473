"""The commands that ask something of a live job: ``paft drain``, ``rollback`` and ``power``."""

import secrets
from typing import Annotated

import typer

from paft.cli.numbers import time_limit
from paft.cli.options import Etcd, JobName, LiveRunDir, RunDir, named_run
from paft.cli.terminal import refuse, refusing
from paft.text import counted
from paft.timing import CUDA_PATIENCE

_MOST = 10**15


def drain(
    run_dir: LiveRunDir = None,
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
    timeout: Annotated[float, time_limit("How long to wait for work to move.", least=0)] = 600,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Move work off slots or racks at a step boundary, with no retry and no lost work."""
    from paft.launch.requests import Drainer

    if etcd and run_dir:
        run_dir, places = None, [str(run_dir), *(places or ())]
    if undo and command:
        refuse("--undo and --exec do not go together; give one of them.")
    if not places and not command:
        refuse("name a slot, such as 0/3, or a rack, such as 0.")
    with named_run(run_dir, etcd, job) as named, refusing(code=1):
        drainer = Drainer(named, timeout)
        if command:
            drainer.upgrade(places or [], command, typer.echo)
        elif undo:
            drainer.undo(*places or ())
        else:
            drainer.drain(*places or ())
    if places and not command:
        typer.echo(f"{'back in use' if undo else 'drained'}: {', '.join(places)}")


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
    timeout: Annotated[float, time_limit("How long to wait for an answer.", least=0)] = 600,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Take a live job back to a kept state, as after a loss spike."""
    from paft.fleet.messages import AskRollBack, RollingBack
    from paft.launch.requests import RequestError, Requests

    request = AskRollBack(secrets.token_hex(8), to, skip)
    with named_run(run_dir, etcd, job) as named, refusing(RequestError, 1):
        answer = Requests(named, timeout).until(request, RollingBack, lambda a: a.step is not None)
    if not answer:
        refuse(
            f"the job has not answered in {timeout:g} s. The request stands, and `paft status` "
            "shows when it is carried out.",
            1,
        )
    skipping = f", and skipping the data of {counted(skip, 'step')}" if skip else ""
    typer.echo(f"rolling back to step {answer.step}{skipping}")


def power(
    run_dir: LiveRunDir = None,
    limit: Annotated[
        str | None, typer.Argument(help="Such as 80kW, 70% of the rated power, or off.")
    ] = None,
    etcd: Etcd = None,
    job: JobName = None,
) -> None:
    """Change the ceiling on the power that a live job's devices draw."""
    from paft.fleet.messages import PowerAnswer, SetPower
    from paft.launch.requests import RequestError, Requests
    from paft.power.ceiling import parse

    if etcd and run_dir and limit is None:
        run_dir, limit = None, str(run_dir)
    if limit is None:
        refuse("give the run and a limit, as in `paft power RUN_DIR 70%`.")
    request = SetPower(parse(limit))
    with named_run(run_dir, etcd, job) as named, refusing(RequestError, 1):
        requests = Requests(named, 2 * CUDA_PATIENCE)
        answer = requests.until(request, PowerAnswer, lambda answer: bool(answer.text))
    if not answer:
        refuse("not every host has read its devices, and the ceiling is unchanged; try again.", 1)
    typer.echo(answer.text)
