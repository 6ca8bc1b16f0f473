"""The commands that start a job's processes: ``paft run``, ``coordinator`` and ``chaos``."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from paft.cli.numbers import time_limit
from paft.cli.options import at_least
from paft.cli.terminal import refuse
from paft.power.ceiling import DEFAULT_RAMP
from paft.power.ceiling import parse as parse_ceiling
from paft.text import printable
from paft.timing import DEBUGGING, HOST_SILENCE


def _text(metavar: str, text: str) -> Any:
    return typer.Option(help=text, metavar=metavar)


Module = Annotated[
    bool, typer.Option("-m", "--module", help="SCRIPT is a module's name, as with `python -m`.")
]


def _command(script: str, args: list[str] | None, module: bool) -> tuple[str, ...]:
    return *(("-m", script) if module else (os.path.expanduser(script),)), *(args or ())  # noqa: PTH111


def run(
    script: Annotated[str, typer.Argument(help="The training script.", metavar="SCRIPT")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    module: Module = False,
    replicas: Annotated[int | None, at_least(1, "Replicas: 1, or all that fit.")] = None,
    replica_size: Annotated[int | None, at_least(1, "Ranks in each: 1, or a slice.")] = None,
    spares: Annotated[int | None, at_least(0, "Spare slots a rack: 0, or 8.")] = None,
    min_replicas: Annotated[int, at_least(1, "With fewer, the job waits.")] = 1,
    platform: Annotated[
        str | None, _text("NAME", "Use the racks of catalina, clemente or san-miguel.")
    ] = None,
    racks: Annotated[int | None, at_least(1, "Racks in service.")] = None,
    reserve_racks: Annotated[int | None, at_least(0, "Racks that stand by.")] = None,
    slice: Annotated[int | None, at_least(1, "Slots of a rack that run ranks: 64.")] = None,
    run_dir: Annotated[Path | None, _text("DIR", "For the logs: paft-runs/<time>.")] = None,
    preload: Annotated[
        list[str] | None, _text("MODULE", "Import it once, before workers are forked.")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(help="Serve Prometheus metrics.", min=1, max=65535, metavar="PORT")
    ] = None,
    metrics_address: Annotated[
        str | None, _text("HOST", "Where the metrics listen: 127.0.0.1.")
    ] = None,
    on_event: Annotated[
        str | None, _text("COMMAND", "Run it with each notable event as JSON on its input.")
    ] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="The leader gets the terminal, and nobody hangs.")
    ] = False,
    host_timeout: Annotated[
        float, time_limit("How long a host may be silent.", least=1)
    ] = HOST_SILENCE,
    hang_timeout: Annotated[
        float | None, time_limit("Drop a replica that makes no progress. Adapts by default.")
    ] = None,
    start_timeout: Annotated[float, time_limit("For a script to reach its step loop.")] = 1800,
    grace: Annotated[float, time_limit("From SIGTERM until the launcher ends regardless.")] = 25,
    health_check: Annotated[
        str | None, _text("COMMAND", "Exits with 0 if $PAFT_SLOT may be used again.")
    ] = None,
    inject: Annotated[
        list[str] | None, _text("FAULT", "Cause a fault, such as kill:replica=1,step=20.")
    ] = None,
    hosts: Annotated[
        str | None, _text("N|MIN:MAX", "Launchers, which share the slots evenly.")
    ] = None,
    host: Annotated[int | None, at_least(0, "This launcher's number, from 0.")] = None,
    address: Annotated[str | None, _text("HOST:PORT", "Where host 0 runs the coordinator.")] = None,
    coordinator: Annotated[
        str | None, _text("HOST:PORT", "Join a `paft coordinator` instead.")
    ] = None,
    etcd: Annotated[str | None, _text("HOST:PORT,...", "Meet and elect through etcd.")] = None,
    job: Annotated[str | None, _text("NAME", "The job's name, the same on every host.")] = None,
    building: Annotated[str | None, _text("NAME", "The building that this host is in.")] = None,
    buildings: Annotated[
        int | None, at_least(1, "Emulate this many buildings; with --building, the job's number.")
    ] = None,
    power_limit: Annotated[
        str | None, _text("LIMIT", "A ceiling for the job's devices: 80kW, or 70% of rated power.")
    ] = None,
    power_ramp: Annotated[
        float, time_limit("The least time in which a power limit moves over its whole range.")
    ] = DEFAULT_RAMP,
) -> None:
    """Run a training script as replicas, and keep it running through failures."""
    from paft.faults.kinds import parse
    from paft.fleet.messages import LaunchSettings
    from paft.fleet.topology.layout import Layout
    from paft.goodput.views.lines import describe
    from paft.goodput.views.metrics import serve
    from paft.launch.hosting import Hosting, etcd_job
    from paft.launch.launcher import launch
    from paft.launch.options import Options
    from paft.system.threads import ThreadError

    on = Hosting.from_flags(hosts, host, address, coordinator, etcd, job, run_dir)
    if replicas is None and platform is None:
        replicas = max(1, (on.hosts * on.slots - (spares or 0)) // (replica_size or 1))
    layout = Layout.from_flags(
        replicas=replicas,
        replica_size=replica_size,
        spares=spares,
        platform=platform,
        racks=racks,
        reserve_racks=reserve_racks,
        slice=slice,
    )
    faults = tuple(map(parse, inject or ()))
    ceiling = parse_ceiling("off" if power_limit is None else power_limit)
    if debug:  # or the others would begin without a leader that has stopped before its loop
        hang_timeout = start_timeout = DEBUGGING
        min_replicas = min_replicas if on.min_hosts else max(min_replicas, layout.replicas)
    settings = LaunchSettings(
        layout,
        on.hosts,
        min_replicas=min_replicas,
        hang_timeout=hang_timeout,
        start_timeout=start_timeout,
        faults=faults,
        min_hosts=on.min_hosts,
        job=on.job,
        buildings=buildings or 0,
        named_buildings=building is not None,
        power_limit=ceiling if ceiling.binds else None,
        power_ramp=power_ramp,
        host_timeout=host_timeout,
    )
    options = Options(
        settings,
        command=_command(script, args, module),
        host=on.host or 0,
        address=on.address,
        standalone=bool(coordinator),
        etcd=etcd_job(etcd, on.job) if etcd else None,
        run_dir=on.run_dir,
        preload=tuple(name.strip() for names in preload or () for name in names.split(",")),
        health_check=health_check,
        grace=grace,
        neighbour=on.neighbour,
        building=(building or "").strip(),
        debug=debug,
        on_event=on_event,
    )
    companion = None
    if metrics_address is not None and not (metrics_port and metrics_address.strip()):
        refuse("--metrics-address takes a host's name or address, and needs --metrics-port too.")
    if metrics_port and not (on.host or on.neighbour):
        if coordinator and not run_dir:
            refuse("--metrics-port reads the coordinator's log; give its --run-dir too.")
        companion = partial(serve, port=metrics_port, host=metrics_address or "127.0.0.1")
    try:
        code = launch(options, describe, companion)
    except ThreadError as error:
        refuse(f"{error}; this machine is short of memory, or at its limit of processes.", 1)
    raise typer.Exit(code)


def coordinator(
    run_dir: Annotated[Path, typer.Argument(help="For the event log and the coordinator's state.")],
    address: Annotated[
        str, typer.Option(help="Where to listen.", metavar="HOST:PORT")
    ] = "127.0.0.1:0",
) -> None:
    """Run a job's coordinator separately from its launchers, or take over from one that died."""
    from paft.control.service import serve
    from paft.control.store.files import RunFolder
    from paft.control.store.interface import EpochClaim
    from paft.launch.run_dir import create

    if not serve(EpochClaim(0, address), RunFolder(create(run_dir)), typer.echo):
        refuse("another coordinator has taken this run over", 1)


def chaos(
    script: Annotated[str, typer.Argument(help="A script that uses paft.Job.", metavar="SCRIPT")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    module: Module = False,
    seed: Annotated[int, at_least(0, "Decides the faults.")] = 0,
    faults: Annotated[int, at_least(1, "At most one a step.")] = 10,
    replicas: Annotated[int, at_least(2, "Of the disturbed run.")] = 3,
    replica_size: Annotated[int, at_least(1, "Ranks in each.")] = 1,
) -> None:
    """Run a script undisturbed and under random faults, and name the first key that differs.

    Both runs use exact=True and a temporary checkpoint folder. Whatever else the script writes, it
    writes in both. The exit code is 0 if they agree, 1 if they differ and 2 if a run fails.
    """
    from paft.faults.chaos import compare
    from paft.launch.options import check_command

    check_command(command := _command(script, args, module))

    def say(line: str) -> None:
        print(f"chaos: {printable(line)}", flush=True)

    agree = compare(list(command), seed, faults, replicas, replica_size, say)
    raise typer.Exit(0 if agree else 1)
