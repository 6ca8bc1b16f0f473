"""How a command refuses."""

from typing import NoReturn

import typer

from paft.goodput.words import printable


def refuse(problem: object, code: int = 2) -> NoReturn:
    typer.echo(f"paft: {printable(str(problem))}", err=True)
    raise typer.Exit(code)
