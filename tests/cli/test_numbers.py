import re

import pytest
import typer
from typer.testing import CliRunner

from paft.cli.main import app
from paft.cli.numbers import amount, count, hours, positive_amount, positive_count, seconds


@pytest.mark.parametrize(
    "typed", ["32768", "32,768", "32_768", "32 768", " +32768 ", "32Ki", "3.2768e4", "32768E0"]
)
def test_a_count_is_read_however_it_is_typed(typed):
    assert count(typed) == 32_768


@pytest.mark.parametrize(
    ("typed", "value"),
    [("0", 0), (".5", 0.5), ("54K", 54_000), ("1.5M", 1.5e6), ("29,491.2", 29_491.2), (1e-5, 1e-5)],
)
def test_an_amount_is_read_however_it_is_typed(typed, value):
    assert amount(typed) == value


def test_a_time_may_have_a_unit_and_else_has_that_of_its_flag():
    assert list(map(seconds, ["30", "30s", "5m", "200ms", "1d", "2K"])) == [
        30,
        30,
        300,
        0.2,
        86400,
        2000,
    ]
    assert list(map(hours, ["2", "2h", "30m"])) == [2, 2, 0.5]


@pytest.mark.parametrize("typed", ["0", "0s", "-1", "nan", "5 parsecs", "m", ""])
def test_every_time_limit_of_a_launch_refuses_what_is_no_time(typed):
    for flag in "hang-timeout", "start-timeout", "host-timeout", "grace", "power-ramp":
        assert (
            "without-a-file"
            in CliRunner().invoke(app, ["run", f"--{flag}=5m", "without-a-file"]).output
        )
        refusal = CliRunner().invoke(app, ["run", f"--{flag}={typed}", "without-a-file"])
        assert (refusal.exit_code, "such as 30, 30s or 5m" in refusal.output) == (2, True)


def test_a_count_in_k_is_refused_with_both_of_its_meanings():
    with pytest.raises(typer.BadParameter, match="'32K' could be 32,000 or 32,768"):
        count("32K")


@pytest.mark.parametrize(
    ("parser", "typed"),
    [
        *((count, typed) for typed in ("32.768", "32.000", "3,2768", "1e-1", "1e99", "1M")),
        *((amount, typed) for typed in ("", ".", "1,5", "0,500", "-1", "nan", "inf", "10m", "5s")),
        (positive_count, "0"),
        (positive_amount, "0.0"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_by_name(parser, typed):
    with pytest.raises(typer.BadParameter, match=re.escape(repr(typed))):
        parser(typed)
