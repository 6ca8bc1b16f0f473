"""Stops under DiLoCo, where a member cannot be set aside: its building may have no other."""

from paft.protocol.coordinator.rounds import Round
from paft.protocol.coordinator.state import CoordinatorState


def follow_stops(state: CoordinatorState, round_: Round, now: float) -> None:
    """If all have stopped, the job closes. If one has gone on, they all take that step."""
    assert round_.state
    statuses = [state.peers[life].status for life in round_.intact]
    left = any(status.left for status in statuses)
    if round_.kind == "outer" and left:
        state.abandon_step(now)
    if round_.kind != "train":
        return
    others = [s for s in statuses if not (s.left or (s.quit and not round_.last))]
    if len(others) == len(statuses):
        return
    gone_on = any(status.place >= 2 * round_.step - 1 for status in others)
    if not others:
        state.abandon_step(now, then="check" if left else "outer")
    elif gone_on and left:
        text = "under DiLoCo, break out of the loop on every replica, or call job.stop()"
        state.end(round_.state.step, "failed", text)
    elif gone_on:
        state.end(round_.step)
        round_.make_last(now)
