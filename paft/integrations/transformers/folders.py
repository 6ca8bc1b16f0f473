"""The ``checkpoint-N`` folders, of which the newest may be half written."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import safe_open
from transformers import PreTrainedModel, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from paft.checkpoint.internal import ReplicaRanks
from paft.integrations import resuming
from paft.integrations.patches import replaced
from paft.integrations.transformers import shards


def is_whole(folder: Any) -> bool:
    """The library writes this file last."""
    try:
        TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def loading_weights(trainer: Any, folder: Any) -> Iterator[None]:
    """Around the library's loading of a folder into the model.

    ``save_pretrained`` renames and splits some architectures' weights. Only ``from_pretrained``
    undoes that, and the ``Trainer`` would go on without them.
    """
    model, stored = trainer.model, set[str]()
    if isinstance(model, PreTrainedModel) and not trainer.is_fsdp_enabled:
        for file in Path(folder).glob("model*.safetensors"):
            with safe_open(file, "pt") as opened:
                stored.update(opened.keys())
    converted = stored and not stored <= model.state_dict().keys()
    quiet = {"_issue_warnings_after_load": lambda _: None} if converted else {}
    with shards.taking_whole_tensors(model), replaced(trainer, **quiet):
        yield
        if converted:
            loaded, notes = type(model).from_pretrained(folder, output_loading_info=True)
            weights, lacking = loaded.state_dict().items(), notes["missing_keys"]
            model.load_state_dict({k: v for k, v in weights if k not in lacking}, strict=False)


def to_resume(given: Any, args: Any) -> tuple[Any, str]:
    """What a life is to load for ``resume_from_checkpoint=given``, or why it loads nothing."""
    folder, unread = _choose(given, str(args.output_dir)), ""
    if folder is True and args.enable_jit_checkpoint:  # the job's own state stands for that folder
        folder, unread = None, f"{args.output_dir} has no checkpoint of a Trainer"
    elif folder not in (None, True):
        folder = os.fspath(folder)
        if not is_whole(folder):
            folder, unread = None, f"{folder} is no whole checkpoint of a Trainer"
    # The leader may write another folder meanwhile, and ranks load theirs together.
    ranks = ReplicaRanks(args.process_index, args.world_size)
    return ranks.gather((folder, unread), tuple[Any, str])[0]


def _choose(given: Any, output_dir: str) -> Any:
    folders = sort_checkpoints(output_dir) if given else []
    if given is True:
        if not folders:
            return given  # which the library refuses
        given = folders[-1]
    torn = folders and Path(given).resolve() == Path(folders[-1]).resolve() and not is_whole(given)
    newest = next(filter(is_whole, reversed(folders)), None) if torn else given or None
    first = resuming.at_launch(newest)
    if first != newest and (not first or is_whole(first)):
        return first
    if torn:
        warnings.warn(f"{given} is half written; resuming from {newest or 'nothing'}", stacklevel=4)
    return newest
