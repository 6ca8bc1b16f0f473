"""The ``paft`` command. Each subcommand imports what is heavy only when it runs."""

from collections.abc import Callable
from functools import wraps
from importlib.metadata import version
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

from paft.cli import checkpoint
from paft.cli.plan import plan
from paft.cli.reports import report, status
from paft.cli.requests import drain, power, rollback
from paft.cli.run import chaos, coordinator, run
from paft.cli.simulate import simulate
from paft.cli.terminal import refusing
from paft.system import streams

_EXAMPLES = """Examples:

\b
  paft run --replicas 3 train.py --lr 3e-4
  paft run --replicas 3 -m package.train
  paft run --replicas 3 --inject kill:replica=1,step=20 train.py
  paft run --platform clemente --racks 2 train.py
  torchrun --nproc-per-node 3 -m paft run train.py
  paft chaos train.py --steps 50
  paft report paft-runs/20260101-120000
  paft plan --gpus 32768 --platform clemente
"""


def _command(function: Callable[..., None]) -> Callable[..., None]:
    """A shell leaves the tilde in ``--flag=~/path`` alone."""

    @wraps(function)
    def call(**given: object) -> None:
        paths = {k: Path(expanduser(v)) for k, v in given.items() if isinstance(v, Path)}  # noqa: PTH111
        with refusing():
            function(**given | paths)

    return call


app = typer.Typer(
    help="Keep PyTorch training running through failures, and end with the same weights.",
    epilog=_EXAMPLES,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Whatever follows the script is the script's.
for launches in (run, chaos):
    app.command(context_settings={"allow_interspersed_args": False})(_command(launches))
for command in (status, report, drain, rollback, power, coordinator, plan, simulate):
    app.command()(_command(command))
app.add_typer(checkpoint.app, name="checkpoint")


@app.callback(invoke_without_command=True)
def _options(
    shows: Annotated[bool, typer.Option("--version", help="Show paft's version.")] = False,
) -> None:
    if shows:
        typer.echo(f"paft {version('paft')}")
        raise typer.Exit


def main() -> None:
    streams.occupy()
    app(prog_name="paft")
