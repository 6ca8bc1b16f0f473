"""``paft chaos``."""

from pathlib import Path
from typing import Annotated

import typer

from paft.cli.options import at_least
from paft.cli.terminal import refuse


def chaos(
    script: Annotated[str, typer.Argument(help="A script that uses paft.Job.", metavar="SCRIPT")],
    args: Annotated[list[str] | None, typer.Argument(help="Its arguments.")] = None,
    seed: Annotated[int, at_least(0, "Decides the faults.")] = 0,
    faults: Annotated[int, at_least(1, "At most one a step.")] = 10,
    replicas: Annotated[int, at_least(2, "Of the disturbed run.")] = 3,
    replica_size: Annotated[int, at_least(1, "Ranks in each.")] = 1,
) -> None:
    """Run a script undisturbed and under random faults, and name the first key that differs.

    Both runs use exact=True and a temporary checkpoint folder. Whatever else the script writes, it
    writes in both. The exit code is 0 if they agree, 1 if they differ and 2 if a run fails.
    """
    from paft.faults.chaos import ChaosError, compare
    from paft.text import printable

    if not Path(script).is_file():
        refuse(f"there is no script {script!r}; give the path of a Python file.")

    def say(line: str) -> None:
        print(f"chaos: {printable(line)}", flush=True)

    try:
        agree = compare([script, *(args or ())], seed, faults, replicas, replica_size, say)
    except ChaosError as error:
        refuse(error)
    raise typer.Exit(0 if agree else 1)
