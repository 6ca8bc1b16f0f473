from importlib.metadata import version

from typer.testing import CliRunner

from paft.cli.main import app


def test_the_command_names_its_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"paft {version('paft')}\n")
