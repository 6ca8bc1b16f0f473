"""Makes one event of what each rank says about the same checkpoint."""

from paft import events


class News:
    def __init__(self) -> None:
        self._last: tuple[str, int] | None = None
        self._parts: list[events.Saving] = []

    def hear(
        self, event: events.Saving | events.Note, ranks: int
    ) -> list[events.Saving | events.Note]:
        """A checkpoint is durable once all ``ranks`` say so; anything else is told by the first."""
        if isinstance(event, events.Note):
            return [event]
        if event.kind != "durable":
            last, self._last = self._last, (event.kind, event.step)
            return [] if last == self._last else [event]
        self._parts = [*self._parts[-4 * ranks :], event]
        parts = [part for part in self._parts if part.step == event.step]
        if len(parts) < ranks:
            return []
        self._parts = [part for part in self._parts if part.step > event.step]
        self._last = None
        seconds, nbytes = max(p.seconds for p in parts), sum(p.nbytes for p in parts)
        return [events.Saving("durable", event.step, event.text, seconds, nbytes)]
