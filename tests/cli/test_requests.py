import pytest
from typer.testing import CliRunner

from paft.cli.main import app


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        ("rollback DIR --to 5", 1, "no job is running in"),
        ("rollback DIR --to 5 --skip -1", 2, "--skip"),
        ("rollback --to 5 --job a", 2, "both --etcd and --job"),
        ("power DIR 70%", 1, "no job is running in"),
        ("power DIR 70", 2, "such as 900W"),
        ("power 70%", 2, "give the run and a limit"),
    ],
)
def test_a_request_that_no_job_can_take_is_refused_with_the_reason(tmp_path, words, code, text):
    result = CliRunner().invoke(app, [str(tmp_path) if w == "DIR" else w for w in words.split()])
    assert (result.exit_code, text in result.stderr) == (code, True)
