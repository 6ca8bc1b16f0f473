"""Makes one event of what each rank says about the same checkpoint."""

from collections import deque

from paft import events

_REMEMBERED = 256  # notices


class CheckpointEvents:
    def __init__(self) -> None:
        self._told: deque[tuple[str, int, str]] = deque(maxlen=_REMEMBERED)
        self._parts: list[events.Saving] = []
        self._warned: set[str] = set()

    def hear(
        self, event: events.Saving | events.Note, ranks: int, *, once: bool = False
    ) -> list[events.Saving | events.Note]:
        """A checkpoint is durable once all ``ranks`` say so; anything else is told by the first."""
        if once:
            if event.text in self._warned:
                return []
            self._warned.add(event.text)
        if isinstance(event, events.Note):
            return [event]
        if event.kind != "durable":
            if (notice := (event.kind, event.step, event.text)) in self._told:
                return []
            self._told.append(notice)
            return [event]
        self._parts = [*self._parts[-4 * ranks :], event]
        parts = [part for part in self._parts if part.step == event.step]
        if len(parts) < ranks:
            return []
        self._parts = [part for part in self._parts if part.step > event.step]
        self._told.clear()
        seconds, nbytes = max(p.seconds for p in parts), sum(p.nbytes for p in parts)
        return [events.Saving("durable", event.step, event.text, seconds, nbytes)]
