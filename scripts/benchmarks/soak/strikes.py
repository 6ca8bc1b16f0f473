"""Faults that the soak causes itself, from outside: signals, damage to files, wrong gradients."""

import contextlib
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import NamedTuple

import psutil

from paft.faults.effects import LauncherFaults
from paft.faults.kinds import parse
from scripts.benchmarks.soak.hosts import Host, Run
from scripts.benchmarks.soak.setups import Setup
from scripts.benchmarks.soak.story import Story

BRIEF, LONG = 0.3, 4.0  # seconds frozen: within every limit on silence, and past most
RATE = 3.0  # a second, at most
# Commits earn strikes, so a slow machine gets fewer. Many more than these in one stall could
# spend a microbatch's tries, or never let a restart end.
EARNED, MOST_SAVED = 2, 8
COMMITS_BETWEEN = 30  # between faults that make a host import torch again
FIRST_DAMAGE = 110  # a step by which older checkpoints are kept


class Strike(NamedTuple):
    name: str
    share: float
    deliver: Callable[[], bool]  # False if it found no victim
    costly: bool = False


class Striker:
    def __init__(self, run: Run, setup: Setup, story: Story, seed: int) -> None:
        self._run, self._setup, self._story = run, setup, story
        self._dice, self._strikes = Random(seed), list(self._mix())
        self._due, self._timers = 0.0, list[tuple[float, Callable[[], object]]]()
        self._files = LauncherFaults(run.folder, self._later)
        self._commits = self._earned = self._last_costly = 0
        self._faulty: list[psutil.Process] = []
        self.delivered = Counter[str]()

    def strike_if_due(self) -> None:
        commits = self._story.commits
        self._earned = min(self._earned + EARNED * (commits - self._commits), MOST_SAVED)
        self._commits = commits
        if not self._earned or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._dice.expovariate(RATE)
        (strike,) = self._dice.choices(self._strikes, [each.share for each in self._strikes])
        between = COMMITS_BETWEEN // (3 if self._setup.replicas == 1 else 1)
        if strike.costly and (commits < self._last_costly + between or not self._all_work()):
            return
        if strike.deliver():
            self.delivered[strike.name] += 1
            self._earned -= 1
            self._last_costly = commits if strike.costly else self._last_costly

    def end_what_is_over(self) -> None:
        now, timers, self._timers = time.monotonic(), self._timers, []
        for due, action in timers:
            if due <= now:
                action()
            else:
                self._timers.append((due, action))

    def all_up(self) -> bool:
        return not self._timers and self._all_work()

    def _all_work(self) -> bool:
        """Every host is up, and all but the spare ones have workers."""
        setup, roles = self._setup, [dict(host.processes()) for host in self._run.hosts]
        spare = setup.hosts * setup.spares // (setup.replicas * setup.ranks + setup.spares)
        idle = sum("worker" not in each for each in roles)
        return idle <= spare and all("fork server" in each for each in roles)

    def _mix(self) -> Iterator[Strike]:
        for role, kills, brief, long in (
            ("worker", 4, 14, 1),
            ("writer", 8, 5, 1),
            ("coordinator", 3, 8, 1),
            ("fork server", 0.8, 2, 1),
            ("launcher", 0.8, 6, 1),
        ):
            costly = role in ("fork server", "launcher")
            yield Strike(f"kill a {role}", kills, partial(self._kill, role), costly)
            yield Strike(f"pause a {role}", brief, partial(self._freeze, role, BRIEF))
            yield Strike(f"freeze a {role}", long, partial(self._freeze, role, LONG))
        yield Strike("SIGTERM to a worker", 1, self._warn_worker)
        yield Strike("preempt", 0.4, self._preempt, costly=True)
        places = {"a host": self._any_host}
        if self._setup.hosts > 1:
            places["the coordinator's host"] = self._coordinating
        if self._setup.hosts > self._setup.buildings > 0:
            places["a building"] = self._any_building
        # A lone replica's copies are for lost hosts, and each wipe takes some away.
        losses, wipes = (8, 1) if self._setup.replicas == 1 else (0.5, 6)
        for name, place in places.items():
            yield Strike(f"lose {name}", losses, partial(self._lose, place), costly=True)
            yield Strike(f"pause {name}", 3, partial(self._suspend, place, BRIEF))
            yield Strike(f"freeze {name}", 0.7, partial(self._suspend, place, LONG))
        yield Strike("wipe a host's snapshots", wipes, self._wipe)
        yield Strike("take storage away", 6, partial(self._break_storage, "away:for=500ms,"))
        yield Strike("damage a checkpoint", 1, partial(self._break_storage, "damage:"))
        # Gross errors only: a small one slips through if its worker is killed before an audit.
        for factor in ("1e6", "nan") if self._setup.audit_every else ():
            yield Strike(f"gradients times {factor}", 4, partial(self._spoil, factor), costly=True)

    def _any_host(self) -> list[Host]:
        return [self._dice.choice(self._run.hosts)]

    def _coordinating(self) -> list[Host]:
        return [host for host in self._run.hosts if "coordinator" in dict(host.processes())]

    def _any_building(self) -> list[Host]:
        building = self._dice.randrange(self._setup.buildings)
        return [h for h in self._run.hosts if self._setup.building_of(h.number) == building]

    def _one(self, role: str) -> list[psutil.Process]:
        found = [each for host in self._run.hosts for its, each in host.processes() if its == role]
        return self._dice.sample(found, min(1, len(found)))

    def _kill(self, role: str) -> bool:
        victims = self._one(role)
        for host in self._run.hosts:
            if host.launcher in victims:
                host.may_exit.add(-signal.SIGKILL)
        return _send(victims, signal.SIGKILL)

    def _spoil(self, factor: str) -> bool:
        """One worker at a time, as kills could otherwise leave a step with no sound replica."""
        if any(worker.is_running() for worker in self._faulty):
            return False
        for mark in self._run.folder.glob("faulty-*"):  # another worker may get that number
            mark.unlink()
        self._faulty = self._one("worker")
        for worker in self._faulty:
            (self._run.folder / f"faulty-{worker.pid}").symlink_to(factor)  # it appears whole
        return bool(self._faulty)

    def _warn_worker(self) -> bool:
        self._allow_preemption()  # which follows if no other replica is intact
        return _send(self._one("worker"), signal.SIGTERM)

    def _preempt(self) -> bool:
        self._allow_preemption()
        for host in self._run.hosts:
            host.preempted = True
        return _send(_all_of(self._run.hosts), signal.SIGTERM)

    def _allow_preemption(self) -> None:
        for host in self._run.hosts:
            host.may_exit.add(128 + signal.SIGTERM)

    def _freeze(self, role: str, seconds: float) -> bool:
        return self._stop(self._one(role), seconds)

    def _suspend(self, place: Callable[[], list[Host]], seconds: float) -> bool:
        return self._stop(_all_of(place()), seconds)

    def _stop(self, victims: list[psutil.Process], seconds: float) -> bool:
        self._later(seconds, lambda: _send(victims, signal.SIGCONT))
        return _send(victims, signal.SIGSTOP)

    def _lose(self, place: Callable[[], list[Host]]) -> bool:
        """Its processes get no chance to tell anyone, and its memory goes with them."""
        _send(_all_of(hosts := place()), signal.SIGSTOP)
        delivered = _send(_all_of(hosts), signal.SIGKILL)
        for host in hosts:
            host.may_exit.add(-signal.SIGKILL)
            for path in host.shared_memory():
                shutil.rmtree(path, ignore_errors=True)
        return delivered

    def _wipe(self) -> bool:
        for scratch in self._any_host()[0].shared_memory():
            with contextlib.suppress(OSError):
                if any(path.is_file() for path in (scratch / "memory").rglob("*")):
                    LauncherFaults(scratch / "memory", self._later).inject(parse("wipe:at=0"), [])
                    return True
        return False

    def _break_storage(self, fault: str) -> bool:
        folder = self._run.folder / "checkpoints"
        if not folder.is_dir() or ("damage" in fault and self._story.step < FIRST_DAMAGE):
            return False
        try:
            self._files.inject(parse(f"{fault}dir={folder},at=0"), [])
        except OSError:
            return False
        return True

    def _later(self, seconds: float, action: Callable[[], object]) -> None:
        self._timers.append((time.monotonic() + seconds, action))


def _all_of(hosts: list[Host]) -> list[psutil.Process]:
    return [process for host in hosts for _, process in host.processes()]


def _send(victims: list[psutil.Process], number: int) -> bool:
    """Whether it reached a live process, and one that was not stopped already for SIGSTOP."""
    unmoved = [psutil.STATUS_ZOMBIE, *([psutil.STATUS_STOPPED] if number == signal.SIGSTOP else [])]
    reached = False
    for victim in victims:
        with contextlib.suppress(psutil.Error):
            before = victim.status()
            victim.send_signal(number)
            reached |= before not in unmoved
    return reached
