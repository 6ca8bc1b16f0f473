"""Tells a fault that comes back at one place, a poisonous batch or a bug, from bad luck."""

from collections import Counter
from collections.abc import Iterable

from paft.events import Cause

# A signal or a hang may be the machine's fault, so it gets more tries than an exception.
TRIES = {"error": 3, "corrupt": 3, "killed": 5, "hang": 5}

STREAK, STREAK_GAP = 5, 20  # one error in this many steps' bodies, each this close to the last


class Strikes:
    def __init__(self, stored: Iterable[tuple[int, int | None, int]] = ()) -> None:
        self._counts = Counter({(step, microbatch): n for step, microbatch, n in stored})
        self._streak: tuple[str, set[int]] = "", set()

    def stored(self) -> tuple[tuple[int, int | None, int], ...]:
        return tuple((step, microbatch, n) for (step, microbatch), n in self._counts.items())

    def add(self, cause: Cause) -> str | None:
        """Count a fault. Once its place has used up its tries, say why the job must stop."""
        if cause.kind not in TRIES or not cause.step or (cause.injected and cause.kind != "error"):
            return None
        where = cause.step, cause.microbatch if cause.item is None else -1 - cause.item
        tries = self._counts[where] = self._counts[where] + 1
        if tries < TRIES[cause.kind]:
            return None
        if cause.kind == "corrupt":
            keys = "".join(cause.text.partition(" in ")[1:])
            return (
                f"replicas disagreed at step {cause.step} on {tries} tries{keys}: something "
                "outside the inner loop changes the model, the optimizer or `state` differently on "
                "each replica, or depends on an object that is missing from `state`"
            )
        place = "outside its batches" if cause.item is None else f"in item {cause.item} of job.map"
        if cause.microbatch is not None:
            samples = f" (samples {', '.join(map(str, cause.samples))})" if cause.samples else ""
            place = f"in microbatch {cause.microbatch}{samples}"
        return f"step {cause.step} failed {tries} times {place}: {cause.text}\n{cause.traceback}"

    def add_to_streak(self, cause: Cause) -> str | None:
        """A bug that only the leader meets kills each new one, at a later step every time."""
        if cause.kind != "error" or cause.injected or not cause.step:
            return None
        text, steps = self._streak
        goes_on = text == cause.text and cause.step <= max(steps, default=0) + STREAK_GAP
        steps = {cause.step, *(steps if goes_on else ())}
        self._streak = cause.text, steps
        if len(steps) < STREAK:
            return None
        where = f"{STREAK} steps from {min(steps)} to {max(steps)}"
        return f"{where} failed outside their batches: {cause.text}\n{cause.traceback}"

    def forget_before(self, step: int) -> None:
        """No rollback will come back to these steps."""
        self._counts = Counter({place: n for place, n in self._counts.items() if place[0] >= step})
