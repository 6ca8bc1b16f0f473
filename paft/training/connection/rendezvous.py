"""A rank's end of its group's rendezvous, which the coordinator serves."""

import threading

from paft.collectives.transport.group import GroupError
from paft.control import wire
from paft.control.client import Connection
from paft.timing import FETCH_AGAIN


class RendezvousClient:
    def __init__(self, connection: Connection, group: wire.GroupId, rank: int) -> None:
        self._connection, self.group, self._rank = connection, group, rank
        self._changed = threading.Condition()
        self._entries: dict[str, bytes] = {}
        self._posts: list[wire.Post] = []
        self._closed = False

    def put(self, key: str, value: bytes) -> None:
        self._posts.append(wire.Post(self.group, self._rank, key, value))
        self._connection.send(self._posts[-1])
        self.get(key)  # if it was lost, only this member can tell: its peers just wait

    def get(self, key: str) -> bytes:
        with self._changed:
            while key not in self._entries:
                if self._closed:
                    raise GroupError("the generation is over")
                self._connection.send(wire.Fetch(self.group, self._rank, key, len(self._entries)))
                if not self._changed.wait_for(
                    lambda: self._closed or key in self._entries, FETCH_AGAIN
                ):
                    for post in self._posts:
                        self._connection.send(post)
            return self._entries[key]

    def add(self, batch: wire.Entries) -> None:
        with self._changed:
            if batch.group == self.group:
                self._entries.update(batch.entries)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
