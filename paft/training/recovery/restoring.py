"""Goes on from a restored state: its place in the data, and what the script now has otherwise."""

from torch import nn

from paft.checkpoint.errors import listing
from paft.checkpoint.job_checkpointer import Restored
from paft.compat.modules import buffers_of, non_persistent
from paft.protocol.messages import Cursor
from paft.training.data.source import DataSource
from paft.training.errors import JobError
from paft.training.state import settings
from paft.training.state.train_state import TrainState


class Restoring:
    """Make it before the state is loaded."""

    def __init__(self, state: TrainState, source: DataSource, steps: int) -> None:
        self._state, self._source, self._steps = state, source, steps
        self._training = [model for model in state.inventory.models if model.training]

    def finish(self, restored: Restored | None, first: int, *, rollback: bool) -> Cursor:
        state = self._state
        self._check_filled()
        if restored is None:
            return self._source.start_at(first)
        if restored.source == "resume_from" and restored.step >= self._steps:
            raise JobError(
                f"resume_from is at step {restored.step}, and step numbers carry on from there, so "
                f"job.steps({self._steps}) has nothing to do; ask for more steps, or take just the "
                "weights from paft.checkpoint.load()"
            )
        # The first release kept this here, for rank 0 alone.
        ours = (
            restored.meta.get("model") == state.fingerprint and not self._source.coordinates.stage
        )
        if ours and "freezing" in restored.meta:
            state.freezing.adopt(restored.meta["freezing"])
        cursor = self._cursor(restored)
        self._compare_settings(restored)
        if not rollback:
            self._tell_of_resume(restored)
        return cursor

    def _cursor(self, restored: Restored) -> Cursor:
        source, forked = self._source, restored.source == "resume_from"
        if "data" not in restored.meta:  # from a plain loop, or imported
            return source.start_at(restored.step)
        try:
            cursor = source.restore(restored.meta["data"])
        except JobError:
            if not forked:
                raise
            self._state.warn("resume_from was trained on other data: starting a first epoch")
            return source.start_at(0)
        stored = restored.meta.get("contents", {})
        changed = [name for name, now in source.contents.items() if stored.get(name, now) != now]
        if "tables" in changed and not forked:
            raise JobError(
                "the dataset has the length that the checkpoint was trained on, but other samples "
                "or another order. If the script splits, shuffles or lists its data, make that the "
                "same in every process, with a seed or sorted(). If the change is meant, start a "
                "new run from this one, with resume_from= and another checkpoint_dir"
            )
        if changed:
            self._state.warn(
                "the dataset gives other samples than it did when the checkpoint was made; "
                "training goes on from the same place in the epoch"
            )
        return cursor

    def _compare_settings(self, restored: Restored) -> None:
        state, inventory = self._state, self._state.inventory
        loaded = settings.of_optimizers(inventory) | settings.of_state(inventory)
        # Without a record of the first values, those that no schedule moves are the stored ones.
        moving = ("lr ", "betas ", "momentum ") if "initial_lr of the optimizer" in loaded else ()
        steady = {
            k: v for k, v in settings.of_optimizers(inventory).items() if not k.startswith(moving)
        }
        first = restored.meta.get("settings", steady)
        for text in settings.check_kinds(inventory, first):
            state.warn(text)
        state.overridden = settings.overridden(state.settings, first | state.overridden, loaded)
        if state.overridden:
            state.warn(settings.explain(state.settings, state.overridden))

    def _tell_of_resume(self, restored: Restored) -> None:
        state = self._state
        if state.replaced:
            state.warn(
                f"the checkpoint has other values of {listing(state.replaced, most=3)} than the "
                "script made, and they are used. To change them for the rest of the run, set them "
                "in the step loop"
            )
        stays_stopped = "trainer" in state.carried
        if restored.meta.get("stopped") and restored.source != "resume_from" and not stays_stopped:
            state.warn(
                f"the stored run was stopped by its script after step {restored.step}, and now "
                "trains on. To keep it stopped, note that in `state`, and break if it says so"
            )
        state.evaluating = [model for model in self._training if not model.training]

    def _check_filled(self) -> None:
        """``to_empty()`` leaves whatever was in memory, and that often shows as NaN."""
        unfilled = [
            f"{path}{name}"
            for path, module in self._state.inventory.modules.items()
            for name in sorted(non_persistent(module))
            if (buffer := buffers_of(module).get(name)) is not None
            and not nn.parameter.is_lazy(buffer)
            and buffer.is_floating_point()
            and buffer.layout is self._state.parameters[0].layout
            and buffer.isnan().any()
        ]
        if unfilled:
            self._state.warn(
                f"{listing(unfilled, most=3)} holds NaN before the first step, and no checkpoint "
                "has filled it; after to_empty(), the script must initialise it"
            )
