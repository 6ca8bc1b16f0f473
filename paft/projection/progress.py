"""A simulated job's account of its time.

Checkpoints are arithmetic here and not events, so that short intervals cost nothing to simulate.
"""

import msgspec


class Seconds(msgspec.Struct):
    """The parts of the wall time. They add up to it."""

    useful: float = 0.0
    lost_work: float = 0.0
    checkpoint_stalls: float = 0.0
    fault_stalls: float = 0.0
    short_handed: float = 0.0
    restarting: float = 0.0
    waiting_for_slots: float = 0.0


class Progress:
    def __init__(self, interval: float, save_stall: float) -> None:
        self.seconds = Seconds()
        self._interval = interval
        self._cycle = interval + save_stall
        self._into_cycle = 0.0
        self._unsaved = 0.0

    def run(self, seconds: float, speed: float) -> None:
        """Train for so long at that share of full speed, saving whenever a checkpoint is due."""
        training = seconds
        if self._interval:
            before = min(self._into_cycle, self._interval)
            saves, self._into_cycle = divmod(self._into_cycle + seconds, self._cycle)
            since_save = min(self._into_cycle, self._interval)
            training = saves * self._interval + since_save - before
            self._unsaved = speed * since_save if saves else self._unsaved + speed * training
        self.seconds.useful += speed * training
        self.seconds.short_handed += (1 - speed) * training
        if self._cycle > self._interval:
            self.seconds.checkpoint_stalls += seconds - training

    def roll_back(self) -> None:
        self.seconds.useful -= self._unsaved
        self.seconds.lost_work += self._unsaved
        self._unsaved = self._into_cycle = 0.0
