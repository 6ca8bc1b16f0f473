"""The relations between the time limits that the code relies on."""

from pathlib import Path

import pytest

from paft.checkpoint import timing


def test_a_stopped_writer_is_told_from_a_silent_one_and_one_poll_decides_neither():
    assert 2 * timing.WRITER_POLL <= timing.WRITER_STOPPED < timing.WRITER_SILENCE


def test_a_writer_that_works_or_waits_for_a_peer_is_never_taken_for_silent():
    quiet = timing.PROGRESS_INTERVAL + sum(timing.DOUBT_PAUSES) + timing.EXCHANGE_POLL[1]
    assert quiet < timing.WRITER_SILENCE


def test_storage_that_answers_is_not_given_up_for_a_snapshot():
    assert timing.PROGRESS_INTERVAL + max(timing.DOUBT_PAUSES) < timing.LISTING_PATIENCE


def test_a_silent_writer_is_replaced_before_the_other_ranks_give_up_on_it():
    assert timing.WRITER_SILENCE + timing.WRITER_EXIT + timing.LONGEST_RETRY < timing.PEER_PATIENCE


def test_closing_outlasts_the_end_of_the_writer_whose_buffers_it_then_frees():
    assert timing.WRITER_POLL + timing.WRITER_EXIT < timing.CLOSE_PATIENCE


def test_a_folder_that_vanished_is_tried_several_times_before_a_job_gives_it_up():
    assert 0 < timing.FIRST_RETRY <= timing.LONGEST_RETRY <= timing.VANISHED_PATIENCE / 2


def test_reminders_come_on_time_and_before_a_silent_writer_is_replaced():
    between_checks = max(timing.WRITER_POLL, timing.LONGEST_RETRY + timing.FIRST_RETRY)
    assert between_checks < timing.REMINDER_INTERVAL < timing.WRITER_SILENCE


def test_absent_ranks_are_named_before_rank_0_saves_alone_and_before_anyone_gives_up():
    named = timing.PEER_REMINDER + timing.ROLL_CALL_POLL[1]
    assert named < timing.ALONE_PATIENCE < timing.PEER_PATIENCE


def test_a_peers_progress_is_looked_for_before_it_is_given_up():
    assert timing.PEER_SURVEY + timing.EXCHANGE_POLL[1] < timing.REMINDER_INTERVAL


@pytest.mark.parametrize("poll", [timing.ROLL_CALL_POLL, timing.EXCHANGE_POLL])
def test_a_poll_always_pauses(poll):
    assert 0 < poll[0] <= poll[1]


@pytest.mark.parametrize(
    "phrase",
    [
        f"gives up after {timing.PEER_PATIENCE / 60:g} minutes",
        f"has waited {timing.ALONE_PATIENCE:g} s on a first save",
        f"retries for {timing.VANISHED_PATIENCE:g} s",
        f"is stopped for {timing.WRITER_STOPPED:g} s",
        f"no answer from storage for {timing.WRITER_SILENCE / 60:g} minutes",
    ],
)
def test_the_manual_gives_these_limits(phrase):
    page = Path(__file__).parents[2] / "docs" / "checkpoints.md"
    assert phrase in " ".join(page.read_text().split())
