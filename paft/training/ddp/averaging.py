"""Refuses data-parallel ranks that drift, because nothing averages their gradients.

paft cannot average in the script's place, as a rank may hold parameters of its own on purpose.
So it checks that those which began equal stay equal. It does so before a step's state is kept,
since ranks that restart from different values look as if they were meant to have them.
"""

from contextlib import ExitStack

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from paft.checkpoint.internal import listing
from paft.collectives.digest import digest
from paft.compat import collectives
from paft.compat.tensors import is_dtensor
from paft.training.accumulation import in_pipeline
from paft.training.errors import JobError
from paft.training.features.points import Feature
from paft.training.inner_loop import InnerLoop
from paft.training.setup import Setup

_Digests = dict[str, int]


class Averaging(Feature):
    def __init__(self, setup: Setup) -> None:
        self._inventory, self._source = setup.state.inventory, setup.source
        self._ranks, self._work = setup.ranks, setup.work
        self._begun, self._checks, self._checked = False, False, 0
        self._watched: dict[str, Tensor] = {}
        self._shared: set[str] = set()  # of those, the ones that must stay equal
        self._unproven = False  # nothing has shown yet that the ranks train one model
        self._problem, self._listening = "", ExitStack()

    def before_step(self, loop: InnerLoop) -> None:
        if self._begun:
            return
        self._begun = True
        self._find_peers()
        inventory = self._inventory
        wrappers = [m for m in inventory.modules.values() if isinstance(m, DistributedDataParallel)]
        in_ddp = {p for wrapper in wrappers for p in wrapper.parameters()}
        names = {p: name for name, p in inventory.named().items() if isinstance(p, Tensor)}
        names = {
            p: names.get(p, "") for p in inventory.parameters
        } | self._work.state_tensors.find()
        self._watched = {
            name: p
            for p, name in names.items()
            if not (p in in_ddp or self._is_spread(p) or nn.parameter.is_lazy(p))
        }
        self._first = {name: digest([p]) for name, p in self._watched.items()}
        equal = self._equal(self._first)
        # Beside a rank's own experts, a parameter that began equal may be an expert's bias.
        mixed = {_root(name) for name in self._first.keys() - equal}
        self._shared = {name for name in equal if _root(name) not in mixed}
        self._unproven = bool(mixed) and len(self._watched) == len(names)
        self._listening.enter_context(collectives.listening(self._hear))

    def after_step(self, loop: InnerLoop) -> None:
        self.at_break(loop)
        if self._problem:
            raise JobError(self._problem)

    def at_break(self, loop: InnerLoop) -> None:
        """Compare the ranks' copies. Those that go on with their loop wait for this one here."""
        if not self._checks or self._checked == loop.number or not loop.work.done:
            return
        self._checked, unused = loop.number, loop.work.state_tensors.unused()
        self._watched = {
            name: p
            for name, p in self._watched.items()
            if (self._unproven or name in self._shared) and p not in unused
        }
        now = {name: digest([p]) for name, p in self._watched.items()}
        equal = self._equal(now)
        changed = {name for name in now if now[name] != self._first[name]}
        self._unproven = self._unproven and not changed & equal
        if drifted := (changed if self._unproven else self._shared & now.keys()) - equal:
            self._problem = (
                "the ranks of a replica get different samples, but nothing averages their "
                f"gradients of {listing(sorted(drifted), most=3)}; put every trained parameter "
                "inside DistributedDataParallel or fully_shard(), or all-reduce its gradient. Or "
                "drop init_process_group() and --replica-size, so that each process is a replica. "
                "If each rank is meant to have its own, initialise it differently on each"
            )

    def close(self) -> None:
        self._listening.close()

    def _find_peers(self) -> None:
        """The ranks that have this one's place in the model, and other samples."""
        own = self._source.coordinates.stage, self._source.coordinates.data_rank
        everyone = self._ranks.gather(own, tuple[int, int])
        places = [(each[0], everyone[:rank].count(each)) for rank, each in enumerate(everyone)]
        self._peers = {rank for rank, at in enumerate(places) if at == places[self._ranks.rank]}

    def _is_spread(self, parameter: Tensor) -> bool:
        """Whether it is a DTensor over several peers, which reduces its own gradient."""
        if not is_dtensor(parameter):
            return False
        holders = parameter.device_mesh.mesh.flatten().tolist()  # type: ignore[attr-defined]
        return len(self._peers.intersection(holders)) > 1

    def _equal(self, own: _Digests) -> set[str]:
        everyone: list[_Digests] = self._ranks.gather(own, _Digests)
        self._checks = any(everyone)
        peers = [everyone[rank] for rank in self._peers]
        return {n for n, value in own.items() if all(p.get(n, value) == value for p in peers)}

    def _hear(self, collective: collectives.Collective) -> None:
        if not self._work.entry:
            return
        routes = collective.name.startswith(("alltoall", "scatter")) and not collective.in_backward
        pipes = collective.name in ("send", "recv") and len(self._peers) == self._ranks.size
        if pipes and self._source.deals_to_ranks() and in_pipeline():
            raise JobError(
                "the stages of a pipeline get different samples, so the targets would not be those "
                "of the inputs; use paft.Batches(..., mesh=mesh['dp']) with a mesh that has a 'pp' "
                "dimension, or put each stage under fully_shard(stage, mesh=mesh['dp'])"
            )
        if routes or pipes:  # to experts or to stages, which may well begin equal
            self._shared = set()
        if routes or pipes or collective.in_backward:
            self._unproven = False


def _root(name: str) -> str:
    return name.rpartition("/")[0] or name
