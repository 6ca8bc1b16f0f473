"""All that a job has before its loop: the script's objects, its data and its options, checked."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from paft.checkpoint.internal import ReplicaRanks
from paft.protocol.member import RankReport
from paft.training import accelerated, fingerprints, preemption
from paft.training.accumulation import Accumulation
from paft.training.connection.environment import Environment
from paft.training.data.choice import as_data
from paft.training.data.draws import Draws
from paft.training.data.global_batch import of_first_launch
from paft.training.data.source import DataSource, open_source
from paft.training.features import buildings, chaos
from paft.training.maps import Maps
from paft.training.options import Options, has_sync_groups
from paft.training.state import settings
from paft.training.state.train_state import TrainState
from paft.training.tasks import Tasks


class Setup:
    """Making one refuses what a job cannot train. It talks to no other process."""

    def __init__(
        self,
        model: object,
        optimizer: object,
        data: Any,
        given: Mapping[str, Any],
        *,
        under_trainer: bool = False,
    ) -> None:
        """``given`` has every keyword argument of ``Job``."""
        options = self.options = Options(**(chaos.adjusted(given) if chaos.is_on() else given))
        self.under_trainer = under_trainer
        accelerated.refuse_other_engines()
        state = self.state = TrainState(model, optimizer, options.state or {})
        env = self.env = Environment()
        self.ranks = ReplicaRanks(env.rank, env.size)
        self._accumulates = options.microbatches is None and accelerated.is_prepared(data)
        each = accelerated.accumulation() if self._accumulates else 1
        data = as_data(data, options.microbatches, partial(of_first_launch, each, options.storage))
        self._processes = accelerated.processes_of(data)
        source = open_source(data, options.seed, state.parameters, env.rank, env.size)
        self.source: DataSource = source
        if source.generators:
            source.generators.exact = options.exact
        if source.edits:
            state.carried["dataset"], source.edits.warn = source.edits, state.warn
        state.carried["data"] = self._processes.around(source) if self._processes else source
        state.carried |= {**accelerated.scalers(optimizer), "seed": source.seed}
        accelerated.make_loss_scales(state.device)
        ramps = source.ramp is not None
        self.settings = replace(options.settings(source.microbatches, env.spec), ramps=ramps)
        env.number_job(stores=options.checkpoint_dir is not None)
        self.tasks, self.maps = Tasks(env, state.device, None), Maps(self)
        self.work = Accumulation(
            state,
            self.settings,
            Draws(source, state.inventory),
            partial(buildings.summation, self.settings),
            ranks=env.size,
            averages=not under_trainer,  # a trainer divides its losses itself
        )

    @contextmanager
    def entered(self) -> Iterator[None]:
        """For as long as the script is in the job's ``with`` block."""
        with ExitStack() as resources:
            resources.enter_context(preemption.listening(for_good=bool(self.env.spec)))
            warn = None if self._accumulates else self.state.warn
            resources.enter_context(accelerated.without_accumulation(warn))
            if self._processes:
                resources.enter_context(self._processes.stepping())
            for each in self.source, self.work, self.tasks:
                resources.callback(each.close)
            yield

    def introduction(self, steps: int) -> RankReport:
        """With all that decides the result, or where it is stored, for replicas to compare."""
        source, state, options, env = self.source, self.state, self.options, self.env
        repeatable = options.exact or options.audit_every
        # Any other job takes one replica's seed along with its state.
        own_seeds = has_sync_groups(vars(options)) and options.resume_from
        described = {
            "the microbatch size": str(source.unit),
            "the seed": str(int(source.seed)) if own_seeds else "",
            **{f"the data's {name}": str(value) for name, value in source.order.items()},
            **{f"the checksum of the data's {name}": c for name, c in source.contents.items()},
            "state": ", ".join(state.inventory.entries),
            **settings.of_optimizers(state.inventory),
            **options.described(),
            **(fingerprints.of_arithmetic(state.device) if repeatable else {}),
            "the model on rank 0": state.fingerprint,
        }
        more: dict[str, Any] = {"steps": steps, "may_skip": not self.under_trainer}
        own = replace(self.settings, described=tuple(described.items()), **more)
        site = env.spec.building if env.spec else ""
        return RankReport(env.rank, env.host, own, state.fingerprint, site=site)
