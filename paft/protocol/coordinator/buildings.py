"""Divides a job's members into sites and sync groups, by their buildings.

A building is a site. All are one sync group, but under DiLoCo each is its own.
"""

from collections.abc import Iterable, Mapping

from paft.protocol.coordinator.recovery import ProtocolRecord
from paft.protocol.coordinator.rounds import Round
from paft.protocol.history import State
from paft.protocol.plans import Kind, Sites
from paft.protocol.rules import agreement, buildings, cadence
from paft.protocol.rules.shares import Shares
from paft.protocol.rules.sites import grouped
from paft.protocol.settings import JobSettings
from paft.protocol.votes import Found, GroupVote, RestoreVote


class Buildings:
    def __init__(self, record: ProtocolRecord) -> None:
        self.names, self.parts, self._settings = record.buildings, record.parts, record.settings
        self.released = record.released
        self._names: dict[int, str] = {}  # by life
        self.limit: tuple[int, int] | None = None  # of restores, until all find the same state
        self._stored: dict[int, set[int]] = {}  # steps of this branch, by building
        self._loss = ""  # of stored states, which a launch found before it looked further back

    @property
    def independent(self) -> bool:
        return bool(self._settings and self._settings.outer_every)

    @property
    def needs_all(self) -> bool:
        """Whether no building can stand in for another."""
        return bool(
            self.independent and self._settings and self._settings.exact and not self.released
        )

    @property
    def held(self) -> int:
        """The last step that every building is known to have stored."""
        steps = [self._stored.get(building, set()) for building in range(self.parts or 1)]
        return max(set.intersection(*steps), default=0)

    def meet(self, life: int, name: str, settings: JobSettings) -> None:
        self._names[life], self._settings = name, settings

    def release(self) -> None:
        """The last outer step has been taken, so any building has the job's last state."""
        self.released = True

    def forget(self, life: int) -> None:
        self._names.pop(life, None)

    def seat(self, lives: list[int]) -> list[int]:
        """Those whose buildings have a number, or can be given one."""
        if any(self._names[life] not in self.names for life in lives):
            most = self.parts if self.independent else 0
            known = self.names if self.parts else ()  # until the job begins, by name alone
            self.names = buildings.numbered(known, set(self._names.values()), most)
        return [life for life in lives if self._names[life] in self.names]

    def sites(self, lives: Iterable[int]) -> dict[int, int]:
        numbers = {name: number for number, name in enumerate(self.names)}
        return {life: numbers[self._names[life]] for life in lives}

    def split(self, lives: Iterable[int]) -> list[list[int]]:
        """Into sync groups."""
        if not self.independent:
            return [list(lives)]
        return list(grouped(sites := self.sites(lives), sites).values())

    def describe(self, sites: Mapping[int, int]) -> dict[int, Sites]:
        """For these members' plans, by site. The first building stores where any job would."""
        members = tuple(sites.values()) if len(set(sites.values())) > 1 else ()
        common = members, self.parts or 1, self.independent
        return {
            site: Sites(site, *common, self._folder(site), self.held)
            for site in set(sites.values())
        }

    def share_out(self, round_: Round, costs: Mapping[int, float], *, calm: bool) -> Shares | None:
        """Each building's part of the step among its own members, so that few subtrees cross.

        None if positions may go to anyone. ``calm`` says that nothing has failed or is healing.
        """
        groups = list(grouped(round_.shares, self.sites(round_.shares)).values())
        alike = len(groups) > 1 and len(set(map(len, groups))) == 1
        if self.independent or (alike and calm):
            return buildings.share_in_parts(round_.count, costs, round_.shares, groups)
        return None

    def must_merge(self, step: int, *, is_last: bool) -> bool:
        """Whether an outer step follows this one."""
        every = self._settings.outer_every if self._settings and not self.released else 0
        return bool(every and step and (is_last or cadence.is_due(step, every)))

    @property
    def is_counting(self) -> bool:
        """The first launch fixes the number of buildings, so it must see them all."""
        assert self._settings
        return self._settings.counts_sites and not (self._settings.buildings or self.parts)

    def missing(self, lives: Iterable[int]) -> int:
        """How many buildings a restore must still wait for."""
        assert self._settings
        wanted = self.parts or self._settings.buildings
        return max(0, wanted - len(set(self.sites(lives).values()))) if self.needs_all else 0

    def stranded(
        self, kind: Kind, state: State | None, intact: list[int], lives: Iterable[int]
    ) -> list[int]:
        """Those with no donor in their building, when another building's state will not do."""
        settings = self._settings
        if self.released or not (self.independent and state and settings):
            return []
        if state.is_new:
            joined = kind == "train" and cadence.is_due(state.step, settings.outer_every)
            may_borrow = not settings.exact and (joined or kind in ("check", "save"))
        else:
            may_borrow = not settings.exact or not state.branch.parent
        present = set(self.sites(intact).values())
        return [] if may_borrow else [k for k, at in self.sites(lives).items() if at not in present]

    def is_short(self, round_: Round) -> bool:
        """Whether a building that the job cannot do without has lost its state."""
        if not (self.needs_all and round_.state):
            return False
        stranded = self.stranded(round_.kind, round_.state, round_.intact, round_.pending)
        return bool(stranded or self.missing(round_.shares))

    def record(self, votes: Mapping[int, GroupVote]) -> None:
        for life, building in self.sites(votes).items() if self.needs_all else ():
            if (step := votes[life].stored) is not None:
                self._stored.setdefault(building, set()).add(step)
                held = self.held
                self._stored[building] = {each for each in self._stored[building] if each >= held}

    def choose(self, votes: Mapping[int, RestoreVote]) -> tuple[Found, set[int]] | None:
        """The state to start from and its holders, or None if a restore must go further back."""
        found, same = agreement.newest(votes)
        if not self.independent or found.source == "scratch":
            return found, same
        newest = self._newest(votes).values()
        oldest = min(agreement.age(each) for each, _ in newest)
        if self.needs_all and oldest != agreement.age(found):
            self.limit = oldest
            return None
        wanted = agreement.age(found)
        return found, {k for each, own in newest if agreement.age(each) == wanted for k in own}

    def refusal(self, votes: Mapping[int, RestoreVote]) -> str:
        """Why the job cannot go on from what its members have found."""
        assert self._settings
        found, _ = agreement.newest(votes)
        present = len(set(self.sites(votes).values()))
        count = self._settings.buildings or present
        fewer_will_do = not (self._settings.buildings or self.needs_all)
        differs = count > found.parts or (count < found.parts and not fewer_will_do)
        if found.parts and not self.parts and differs:
            return (
                f"the stored run was trained in {found.parts} buildings, and this launch has "
                f"{count}, which would change its result; launch it in {found.parts}, or start a "
                "new run from it with resume_from= and another checkpoint_dir"
            )
        if not self.needs_all or self.parts:
            return ""
        newest = {name: each for name, (each, _) in self._newest(votes).items()}
        behind = min(newest, key=lambda name: newest[name].step)
        if not self._loss and newest[behind].step < found.held:
            self._loss = (
                f"building {behind} can restore nothing later than step {newest[behind].step}, "
                f"though all had stored step {found.held}, and they have no earlier step in "
                "common; put its folder in checkpoint_dir back, or start a new run with "
                "resume_from= and another checkpoint_dir"
            )
        # All may go back to a step that each still has, but not give up the whole run.
        has_state = all(each.source in ("memory", "storage") for each in newest.values())
        return "" if has_state else self._loss

    def begin_branch(self, found: Found, lives: Iterable[int]) -> None:
        assert self._settings
        present = len(set(self.sites(lives).values()))
        self.parts = self.parts or found.parts or self._settings.buildings or present
        self.limit, self._stored = None, {}

    # For the log. Each is empty if there is nothing to say.

    def say_missing(self, lives: Iterable[int]) -> str:
        text = "of the job's buildings, without which exact DiLoCo cannot go on"
        return f"{missing} {text}" if (missing := self.missing(lives)) else ""

    def say_limit(self) -> str:
        text = "not every building has a state after step {}, so all go back to that"
        return text.format(self.limit[1]) if self.limit else ""

    def say_at_launch(self) -> str:
        needless = self._settings and self._settings.counts_sites and self.parts == 1
        return "between_buildings is set, but the job is in one building" if needless else ""

    def say_at_end(self, lives: Iterable[int]) -> str:
        folder = self._folder(min(self.sites(lives).values()))
        return folder and f"the first building is away, so the last state is in {folder}"

    def _newest(self, votes: Mapping[int, RestoreVote]) -> dict[str, tuple[Found, set[int]]]:
        """By building, as each has a state of its own."""
        return {
            self._names[own[0]]: agreement.newest({k: votes[k] for k in own})
            for own in self.split(votes)
        }

    def _folder(self, site: int) -> str:
        return f"building-{site}" if self.independent and site else ""
