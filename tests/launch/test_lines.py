"""Several writers on one terminal."""

import random
from contextlib import closing

import pytest

from paft.launch import lines
from paft.launch.loop import Loop
from paft.timing import OPEN_LINE

OUT, ERR, LAUNCHER = ("rank", 1), ("rank", 2), ("launcher", 2)


@pytest.fixture
def loop():
    with closing(Loop()) as loop:
        yield loop


@pytest.fixture
def shown():
    return bytearray()


@pytest.fixture
def terminal(loop, shown):
    return lines.Lines(loop, lambda _, data: shown.extend(data))


@pytest.mark.parametrize("seed", range(20))
def test_lines_stay_whole_and_in_order_however_they_are_cut(terminal, shown, seed):
    draw = random.Random(seed)
    written = {
        source: [b"%s %d line %d" % (source[0].encode(), source[1], n) for n in range(30)]
        for source in (OUT, ERR, LAUNCHER)
    }
    left = {source: b"\n".join(text) + b"\n" for source, text in written.items()}
    while left:
        source, size = draw.choice(sorted(left)), draw.randint(1, 40)
        terminal.put(source, left[source][:size])
        if rest := left.pop(source)[size:]:
            left[source] = rest
    seen = bytes(shown).splitlines()
    assert len(seen) == 90
    for text in written.values():
        assert [line for line in seen if line in text] == text


def test_a_line_that_does_not_end_holds_others_for_a_while_only(loop, terminal, shown):
    terminal.put(OUT, b"Loading")
    terminal.put(ERR, b"a warning\n")
    loop.now += OPEN_LINE / 2
    terminal.put(OUT, b".")
    assert shown == b"Loading."
    loop.now += OPEN_LINE
    loop._timers.run(blocking=False)
    assert shown == b"Loading.a warning\n"


def test_a_progress_bar_holds_nobody(terminal, shown):
    pieces = [(ERR, b"\r50%"), (ERR, b"\r   \r"), (OUT, b"loss 2\n"), (ERR, b"\r51%")]
    for source, data in pieces:
        terminal.put(source, data)
    assert shown == b"".join(data for _, data in pieces)


def test_a_flood_is_not_kept_for_an_open_line(terminal, shown):
    terminal.put(OUT, b"Loading")
    for _ in range(lines.MOST_HELD // 1000 + 1):
        terminal.put(ERR, b"x" * 999 + b"\n")
    assert len(shown) > lines.MOST_HELD


def test_all_is_shown_at_the_end(terminal, shown):
    for source, data in (OUT, b"a"), (ERR, b"b"), (LAUNCHER, b"c\n"):
        terminal.put(source, data)
    terminal.close()
    assert shown == b"abc\n"
