"""Goes on from a restored state: finds its place in the data, and applies the script's edits."""

from collections.abc import Collection, Mapping

from torch import nn

from paft.checkpoint.internal import Restored, adapters, listing
from paft.compat.modules import buffers_of, non_persistent
from paft.protocol.history import Cursor
from paft.training.errors import JobError
from paft.training.recovery.ownership import Origin, Presence
from paft.training.recovery.retuning import Retuning
from paft.training.recovery.run_folder import Receipt
from paft.training.setup import Setup
from paft.training.state import settings


class Restoring:
    """Make it while the state is still the script's own. It serves every restore of its process."""

    def __init__(self, setup: Setup, steps: range) -> None:
        state, env, options = setup.state, setup.env, setup.options
        folder = options.checkpoint_dir and options.described()["checkpoint_dir"]
        self._state, self._source, self._folder = state, setup.source, folder
        self._first, self._steps = steps.start, steps.stop
        self._training = [model for model in state.inventory.models if model.training]
        self._ranks, self._origin = setup.ranks, Origin(state, env)
        self._retuning = Retuning(state.inventory)
        self._presence, self.receipt = Presence(folder), Receipt(env.run_dir, folder)
        self._restartable = bool(env.spec)
        self._new: list[str] = []  # entries that the run in resume_from did not have
        self._anew = False  # that run had other data, or a scheduler that this one lacks
        self.meta = {"origin": self._origin.record, "start": steps.start}
        self.meta |= adapters.meta_of(state.inventory.entries)

    def begin(self) -> None:
        """Before a launch touches storage. All ranks call it together."""
        first, *others = self._ranks.gather(self._folder, str | None)
        if other := next((each for each in others if each != first), None):
            raise JobError(
                f"checkpoint_dir is {first} on rank 0 and {other} on another rank, but all store "
                "their parts in one folder; name it alike in every process, not by its own clock"
            )

    def for_new_run(self, stored: Mapping[str, Collection[object]]) -> Mapping[str, object]:
        """What to load from another run, given its entries and their keys."""
        entries, retuning = self._state.entries(), self._retuning
        unused = [keys for name, keys in stored.items() if name not in entries]
        self._anew = any("last_epoch" in keys for keys in unused)
        self._new = [name for name in entries if retuning.is_new(name, stored.get(name), unused)]
        for name in self._new:
            del entries[name]
        return entries

    def stored(self, step: int, serial: int, branch: str) -> None:
        """This process has made a checkpoint durable."""
        if self._ranks.rank == 0:
            self._presence.show(serial, branch)
            self.receipt.write(step)

    def needs_fresh_process(self, restored: Restored | None) -> bool:
        """Whether part of that state is the script's own, which this process has trained away."""
        if restored is None:
            return True
        if restored.kept and not self._restartable:
            raise JobError(
                f"{restored.lack}, so only a new process can go back to it; use `paft run`"
            )
        lacks_loop = "data" not in restored.meta and "trainer" in self._state.carried
        return self._restartable and bool(restored.kept or lacks_loop)

    def close(self) -> None:
        self._presence.close()

    def finish(self, restored: Restored | None, *, rollback: bool) -> Cursor:
        state = self._state
        self._check_filled()
        if restored is None:
            return self._source.start_at(self._first)
        if restored.source == "resume_from" and restored.step >= self._steps:
            raise JobError(
                f"resume_from is at step {restored.step}, and step numbers carry on from there, so "
                f"job.steps({self._steps}) has nothing to do; ask for more steps, or take just the "
                "weights from paft.checkpoint.load()"
            )
        # Checkpoints of the first release have this here, for rank 0 alone.
        ours = (
            restored.meta.get("model") == state.fingerprint and not self._source.coordinates.stage
        )
        if ours and "freezing" in restored.meta:
            state.freezing.adopt(restored.meta["freezing"])
        cursor = self._cursor(restored)
        self._retuning.align(restored.kept)
        self._retune(restored, cursor, launches=not rollback)
        if not rollback:
            self._tell_of_resume(restored)
        return cursor

    def _cursor(self, restored: Restored) -> Cursor:
        source, forked = self._source, restored.source == "resume_from"
        if forked and source.edits:
            source.edits.forget()
        if "data" not in restored.meta:  # from a plain loop, or imported
            return source.start_at(restored.step)
        try:
            cursor = source.restore(restored.meta["data"])
        except JobError:
            if not forked:
                raise
            self._state.warn("resume_from was trained on other data: starting a first epoch")
            self._anew = True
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
            self._anew = True
            self._state.warn(
                "the dataset gives other samples than it did when the checkpoint was made; "
                "training goes on from the same place in the epoch"
            )
        return cursor

    def _retune(self, restored: Restored, cursor: Cursor, *, launches: bool) -> None:
        """A rollback to an earlier launch's state must change it just as this launch did."""
        state, retuning, meta = self._state, self._retuning, restored.meta
        # Releases that kept the checkpoint's values noted what the run had really begun with.
        first, state.overridden = meta.get("settings", retuning.unrecorded()) | state.overridden, {}
        for text in settings.check_kinds(state.inventory, first):
            state.warn(text)
        tuned, others = retuning.changes(first, preloaded=bool(meta.get("start") or self._first))
        script = retuning.script
        texts = {
            name: f"{name} is {script.get(name, 'unset')} here, not {first.get(name, 'unset')}"
            for name in (*tuned, *others)
        }
        change = listing([texts[name] for name in tuned], "; ", 4)
        if restored.source == "resume_from":
            retuning.fork(texts, self._new, self._steps - restored.step, anew=self._anew)
            if launches and "data" not in meta and (lack := [*restored.kept, *self._new]):
                state.warn(f"{listing(lack, most=4)} begins as the script made it")
            if launches and retuning.rates != retuning.first_rates:
                state.warn(
                    f"the new run goes on from step {restored.step} of its schedule, at a "
                    f"learning rate of {listing(retuning.rates, most=4)}"
                )
            return
        kinds = retuning.other_kinds(first)
        swap = f"{listing(kinds)} is of another kind here than in the checkpoint" if kinds else ""
        if launches:
            self._require_ours(restored, cursor, swap or (change if "settings" in meta else ""))
        if tuned and "settings" in meta:
            retuning.apply(tuned)
            state.warn(f"{change}. The script's values are used from step {restored.step + 1}")
        elif tuned and not kinds:
            # Nothing says whether the script or the run itself has changed them.
            state.warn(f"{change}. To go on with the script's values, use resume_from=")
        if kinds:
            retuning.replace(kinds)
            state.warn(f"{swap}. The script's schedule is used from step {restored.step + 1}")
        if others and launches:
            change = listing([texts[name] for name in others], "; ", 4)
            state.warn(f"{change}. A resume restores `state`; set such a value in the step loop")

    def _require_ours(self, restored: Restored, cursor: Cursor, change: str) -> None:
        """``change`` is in the rates or their schedule.

        People edit a script between launches on purpose. But an edit that would take no step, or
        that meets the stored run alive, is another experiment that has its folder by mistake.
        """
        stored, step = restored.meta.get("origin", {}), restored.step
        stopped = restored.meta.get("stopped") and "trainer" in self._state.carried
        idle = bool(step >= self._steps or self._source.room(cursor) == 0 or stopped)
        live = self._presence.is_taken()
        # Rank 0 has recorded its own part of the model. No steps at all is a way to load a run.
        judges = self._ranks.rank == 0 and self._steps > 0
        why = self._origin.other_weights(stored, any_seed=idle or live) if judges else ""
        edit = self._origin.edit(stored, own_modules=idle or live) if judges else ""
        if self._steps and (idle or live):
            why = edit or change or why
        if step > self._steps > 0:
            why = why or f"it is at step {step}, and this one is to end at step {self._steps}"
        if live and judges and stored.get("command") != self._origin.record["command"]:
            why = why or "it is still running, from another script or with other arguments"
        if why:
            raise JobError(
                f"{self._folder or 'the run directory'} holds another experiment, which is left as "
                f"it is: {why}. Give this one a checkpoint_dir of its own, and to start from the "
                "stored state, give that folder as resume_from="
            )
        if edit:
            self._state.warn(f"{edit}. The stored weights train on in the script's model")

    def _tell_of_resume(self, restored: Restored) -> None:
        state = self._state
        if restored.kept:
            state.warn(f"{restored.lack}, so that begins as the script made it")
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
