"""Rounds that fail or stand still although every member lives: a broken link, or a lost message."""

from collections import Counter

from paft import events
from paft.events import Cause
from paft.protocol import signals
from paft.protocol.peers import MIN_TIMEOUT, HangDetector
from paft.protocol.roster import Effect, Roster

FIRST_PAUSE = 0.5  # seconds for news of a death to explain a failed group; it doubles each try
TRIES = 4
HEAL_FACTOR = 10  # no data moves while a joiner makes room for the state, or loads it


class Stalls:
    """Regroups a bounded number of times, and then makes the group smaller.

    Data that arrives counts as a member's progress, so a slow transfer is no stall.
    """

    def __init__(self, roster: Roster, watch: HangDetector, effects: list[Effect]) -> None:
        self._roster, self._watch, self._effects = roster, watch, effects
        self._tries = 0
        self._issued = self._probed = 0.0
        self._troubled: float | None = None
        self._trouble = ""

    def issued(self, now: float) -> None:
        self._issued = self._probed = now
        self._troubled = None

    def committed(self) -> None:
        self._tries = 0

    def troubled(self, trouble: str, now: float) -> None:
        if self._troubled is None:
            self._troubled, self._trouble = now, trouble

    def check(self, now: float) -> None:
        round_ = self._roster.round
        if not round_ or not round_.plans or round_.voted or round_.kind == "restore":
            return
        failed = self._troubled is not None and now - self._troubled >= FIRST_PAUSE * 2**self._tries
        if len(round_.shares) > 1 and (failed or now - self._probed >= self._watch.overdue):
            self._probed = now
            self._effects.append(signals.Overdue(tuple(round_.shares)))
        patience = max(self._watch.timeout, MIN_TIMEOUT) * (HEAL_FACTOR if round_.joiners else 1)
        if not failed and (now - self._issued < patience or self._moved(now - patience)):
            return
        self._tries += 1
        round_.void(now)
        what = self._trouble if failed else f"all waited for {patience:.0f} s"
        if self._tries < TRIES:
            text = f"step {round_.step}: every replica lives, but {what}; regrouping"
            self._effects.append(events.Note(text))
        elif (victim := self._roster.most_expendable(Counter(list(round_.shares)))) is not None:
            self._tries = 0
            self._roster.dismiss(victim, Cause("link", f"regrouped {TRIES} times: {what}"), now)

    def _moved(self, since: float) -> bool:
        assert self._roster.round
        peers = [self._roster.peers[life] for life in self._roster.round.shares]
        return any(peer.moved > since or not peer.status.activity.waiting for peer in peers)
