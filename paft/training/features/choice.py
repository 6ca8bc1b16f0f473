"""Which features a job has, in the order in which each point calls them."""

from paft.training.connection.launcher import LauncherClient
from paft.training.ddp.averaging import Averaging
from paft.training.features import chaos
from paft.training.features.audits import Audits
from paft.training.features.buildings import Buildings
from paft.training.features.diloco import DiLoCo, Outer
from paft.training.features.faults import InjectedFaults
from paft.training.features.points import Feature
from paft.training.features.power import PowerCeiling
from paft.training.features.trackers import Trackers
from paft.training.replay.check import ReplayCheck
from paft.training.setup import Setup


def features_of(setup: Setup, launcher: LauncherClient) -> list[Feature]:
    state, spec, settings = setup.state, setup.env.spec, setup.settings
    features: list[Feature] = [ReplayCheck(setup), Buildings(settings)]
    if setup.source.coordinates.data_ranks > 1:
        features.insert(0, Averaging(setup))
    if isinstance(between := setup.options.between_buildings, DiLoCo):
        features.append(Outer(between, state))
    if settings.audit_every:
        features.append(Audits(state, sharded=setup.env.size > 1))
    if chaos.is_on():
        features.append(chaos.Witness(state))
    if spec and spec.failpoints:
        features.append(InjectedFaults(launcher, spec, state.parameters))
    if spec:
        features.append(PowerCeiling(spec))
    if spec and spec.run_dir:
        features.append(Trackers(setup.env))
    return features
