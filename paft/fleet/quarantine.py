"""A slot that failed is used again only once it has passed a health check."""

from collections.abc import Iterable
from dataclasses import dataclass

from paft.fleet.messages import Check, HostReport
from paft.fleet.state import ClusterState

CHECK_TRIES = 6  # failed checks in a row that retire a slot; the pause between them doubles
FIRST_PAUSE = 1.0


@dataclass
class _Patient:
    due: float | None  # of its next check; None is never
    check: Check | None = None
    failed: int = 0


class Quarantine:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._patients: dict[str, _Patient] = {}
        for slot in state.fleet.snapshot().quarantined:
            self._admit(slot, state.record.broken.get(slot, 0.0))

    @property
    def hopeful(self) -> bool:
        """Whether a slot may yet come back."""
        return any(patient.due is not None for patient in self._patients.values())

    def awaits_first_check(self, slot: str) -> bool:
        patient = self._patients.get(slot)
        reachable = self._state.fleet.state(slot) == "quarantined"
        return reachable and patient is not None and bool(patient.check) and not patient.failed

    def suspect(self, slot: str, reason: str, count: bool) -> None:
        """Deaths alone retire a slot only while its rack has more slots than it needs."""
        fleet, layout = self._state.fleet, self._state.settings.layout
        if slot not in self._patients:
            rack = layout.slots(slot.partition("/")[0])
            left = sum(fleet.state(other) != "retired" for other in rack)
            fleet.fail(slot, reason=reason, count=count and left > layout.slice)
            self._admit(slot, 0.0)

    def break_down(self, slots: list[str], seconds: float | None) -> list[int]:
        """Fail slots until a repair time, or for good. Returns the lives that are hit."""
        hit = self._state.fleet.fail(*slots, count=False)
        for slot in slots:
            self._state.record.broken[slot] = seconds
            self._admit(slot, seconds)
        return hit

    def pardon(self, slots: Iterable[str]) -> None:
        """Give retired slots another check."""
        for slot in slots:
            if self._state.fleet.state(slot) == "retired":
                self._state.fleet.forgive(slot)
                self._admit(slot, 0.0)

    def checks(self) -> dict[int, list[Check]]:
        found: dict[int, list[Check]] = {}
        for slot, patient in self._patients.items():
            if patient.check:
                found.setdefault(self._state.settings.locate(slot)[0], []).append(patient.check)
        return found

    def hear(self, report: HostReport) -> None:
        for slot, patient in list(self._patients.items()) if report.checked else ():
            if patient.check and patient.check.id in report.checked:
                self._judge(slot, patient, report.checked[patient.check.id])

    def advance(self) -> None:
        state = self._state
        for slot, patient in self._patients.items():
            due = patient.due is not None and patient.due <= state.now
            if due and not patient.check and state.fleet.holder(slot) is None:
                patient.check = Check(state.new_id(), slot, state.settings.locate(slot)[1])

    def _admit(self, slot: str, wait: float | None) -> None:
        self._state.changed = True
        if self._state.fleet.state(slot) != "retired":
            self._patients[slot] = _Patient(None if wait is None else self._state.now + wait)

    def _judge(self, slot: str, patient: _Patient, flaw: str) -> None:
        state = self._state
        state.changed = True
        state.record.broken.pop(slot, None)
        if not flaw:
            state.fleet.repair(slot, reason="it passed its health check")
            del self._patients[slot]
            return
        patient.failed += 1
        patient.check = None
        patient.due = state.now + FIRST_PAUSE * 2 ** (patient.failed - 1)
        if patient.failed == 1:
            state.note(f"slot {slot} failed its health check ({flaw})")
        if patient.failed == CHECK_TRIES:
            while slot not in state.fleet.snapshot().retired:
                state.fleet.fail(slot, reason=f"health check: {flaw}")
            del self._patients[slot]
