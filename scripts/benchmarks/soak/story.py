"""What a run's log says has happened."""

import re
import time
from collections import Counter
from pathlib import Path

from paft import events
from paft.control.store import open_store
from paft.faults.kinds import KINDS, parse

_INJECTED = re.compile(r"((\S+).rate=\S+)(?: on replica (\d+))?")


class Story:
    """An injected fault that should end a process counts only once the log shows that it has."""

    def __init__(self, folder: Path) -> None:
        self._tail = open_store(folder).tail()
        self._awaited: dict[object, str] = {}  # by the sign that it was delivered
        self._slowed: set[object] = set()
        self.delivered, self._kinds = Counter[str](), Counter[type]()
        self._losses, self._rollbacks = Counter[str](), Counter[str]()
        self.after_lost_hosts, self._host_lost = Counter[str](), False  # rollbacks, by source
        self.step, self.moved = 0, time.monotonic()
        self._last_commit = self._longest_stall = 0.0

    @property
    def commits(self) -> int:
        return self._kinds[events.Committed]

    def follow(self) -> None:
        for event in self._tail.read():
            self._kinds[type(event)] += 1
            match event:
                case events.Injected():
                    self._injected(event.text)
                case events.Committed():
                    stall = event.time - (self._last_commit or event.time)
                    self._longest_stall = max(self._longest_stall, stall)
                    self.step, self._last_commit = event.step, event.time
                    self.moved = time.monotonic()
                    self._awaited.pop("any loss", None)
                case events.ReplicaLost():
                    self._losses[event.cause.kind] += 1
                    self._host_lost |= event.cause.kind == "host"
                    if event.cause.injected:
                        self._confirm(event.replica) or self._confirm("any loss")
                case events.ReplicaStarted():
                    self._awaited.pop(event.replica, None)
                    self._slowed.discard(event.replica)
                case events.CoordinatorStarted():
                    self._confirm("coordinator")
                case events.Began():
                    self._rollbacks[event.source] += event.rollback
                    self.after_lost_hosts[event.source] += self._host_lost and event.rollback
                    self._host_lost = False

    def tell(self) -> None:
        print(f"replicas lost: {self._losses.total()}", dict(self._losses.most_common()))
        print(f"rollbacks: {self._rollbacks.total()}", dict((+self._rollbacks).most_common()))
        print("of those, after a lost host:", dict(+self.after_lost_hosts))
        told = events.Committed, events.Retried, events.Healed, events.CoordinatorStarted
        for kind in (*told, events.RunStarted):
            print(f"{kind.__name__}: {self._kinds[kind]}")
        print(f"longest time without a commit: {self._longest_stall:.1f} s")

    def _injected(self, text: str) -> None:
        match = _INJECTED.match(text)
        assert match, text
        fault, name, replica = parse(match[1]), match[2], match[3] and int(match[3])
        if fault.target == "coordinator":
            self._awaited["coordinator"] = name
        elif fault.kind == "fail" or KINDS[fault.kind].ends_life != "never":
            self._awaited["any loss" if replica is None else replica] = name
        elif fault.kind != "slow":
            self.delivered[name] += 1
        elif replica not in self._slowed:
            self._slowed.add(replica)
            self.delivered[name] += 1

    def _confirm(self, sign: object) -> bool:
        if name := self._awaited.pop(sign, None):
            self.delivered[name] += 1
        return bool(name)
