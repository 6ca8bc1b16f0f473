"""The coordinator's end of the rendezvous through which a generation's groups connect."""

from collections import defaultdict

from paft.control.wire import Entries, Fetch, GroupId, Post


class RendezvousServer:
    """Holds the newest generation's entries only. Replies come in batches, to scale with size."""

    def __init__(self) -> None:
        self._group: GroupId = (0, 0)
        self._entries: dict[int, dict[str, bytes]] = defaultdict(dict)
        self._waiting: dict[tuple[int, str], dict[bytes, Fetch]] = defaultdict(dict)

    def handle(self, sender: bytes, message: Post | Fetch) -> list[tuple[bytes, Entries]]:
        if message.group < self._group:
            return []
        if message.group > self._group:
            self._group = message.group
            self._entries.clear()
            self._waiting.clear()
        entries, place = self._entries[message.rank], (message.rank, message.key)
        if isinstance(message, Post):
            entries.setdefault(message.key, message.value)
        else:
            self._waiting[place][sender] = message
        if message.key not in entries:
            return []
        known = list(entries.items())
        return [
            (asker, Entries(fetch.group, fetch.rank, known[fetch.have :]))
            for asker, fetch in self._waiting.pop(place, {}).items()
        ]
