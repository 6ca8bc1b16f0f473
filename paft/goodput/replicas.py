"""What each replica is doing, as far as the log tells."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from paft import events

ReplicaState = Literal["training", "starting", "down", "ended"]


@dataclass
class Replica:
    # Two lives can overlap: a replica's next start may be logged before the loss of the last.
    newest: int | None = None  # its latest life, while that lives
    intact: int | None = None  # the life that holds the job's state
    ended: bool = False
    restarts: int = 0
    slots: list[str] = field(default_factory=list)

    @property
    def state(self) -> ReplicaState:
        if self.ended:
            return "ended"
        if self.intact is not None:
            return "training"
        return "down" if self.newest is None else "starting"


class ReplicaStates:
    def __init__(self) -> None:
        self.replicas: dict[int, Replica] = {}

    def add(self, event: events.Event) -> Iterable[int]:
        """Returns the replicas whose state the event may have changed."""
        match event:
            case events.RunStarted():
                self.replicas = {number: Replica() for number in range(event.replicas)}
            case events.ReplicaStarted():
                replica = self.replicas.setdefault(event.replica, Replica())
                replica.newest, replica.slots, replica.ended = event.life, event.slots, False
                replica.restarts += event.restart
                return (event.replica,)
            case events.Healed():
                self.replicas.setdefault(event.replica, Replica()).intact = event.life
                return (event.replica,)
            case events.ReplicaLost():
                replica = self.replicas.setdefault(event.replica, Replica())
                if replica.intact == event.life:
                    replica.intact = None
                if replica.newest == event.life:
                    replica.newest = None
                return (event.replica,)
            case events.Began():
                holders = set(event.replicas)
                for number, replica in self.replicas.items():
                    replica.intact = replica.newest if number in holders else None
            case events.Finished() | events.RunEnded():
                for replica in self.replicas.values():
                    replica.ended = True
            case _:
                return ()
        return self.replicas
