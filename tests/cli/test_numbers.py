import re

import pytest
import typer

from paft.cli.numbers import amount, count, positive_amount, positive_count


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
