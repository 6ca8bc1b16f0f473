"""Several replicas' sources in one process, which hear each other's notes."""

from types import SimpleNamespace

from paft.protocol.history import Cursor
from paft.training.data.source import open_source


class Members:
    def __init__(self, data, count=1, state=None, step=0):
        """With ``state``, they resume after that step."""
        self.data, self.sources = data, [open_source(data, 0, (), 0, 1) for _ in range(count)]
        for source in self.sources:
            source.start_at(0) if state is None else source.load_state_dict(state)
        self.cursor = Cursor(step * self.sources[0].microbatches)

    @property
    def state(self):
        first, *others = (source.state_dict() for source in self.sources)
        assert all(other == first for other in others)
        return first

    def join(self):
        self.sources += Members(self.data, state=self.state).sources

    def take(self, steps):
        return [batch for _ in range(steps) for batch in self._step()]

    def _step(self):
        batches, notes, size = [], [], len(self.sources)
        for index, source in enumerate(self.sources):
            count = source.microbatches
            share = range(index * count // size, (index + 1) * count // size)
            batches += [source.load(self.cursor.microbatch(at), iter(())) for at in share]
            state = SimpleNamespace(start=self.cursor)
            plan = SimpleNamespace(state=state, count=count, missing=(), index=index, size=size)
            notes.append(source.note(plan))
        self.cursor = self.cursor.after(count)
        for source in self.sources:
            source.commit(self.cursor, notes)
        return batches


def resumes_anywhere(data, steps, stops=None):
    """All the batches, which a resume after each of ``stops`` must give too."""
    members, states, batches = Members(data), [], []
    for _ in range(steps):
        batches.append(members.take(1))
        states.append(members.state)
    for stop in stops or range(1, steps):
        again = Members(data, state=states[stop - 1], step=stop)
        assert [again.take(1) for _ in batches[stop:]] == batches[stop:], stop
    return [batch for step in batches for batch in step]
