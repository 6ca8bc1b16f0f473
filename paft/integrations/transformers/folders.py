"""The ``checkpoint-N`` folders, of which the newest may be half written."""

import os
import warnings
from pathlib import Path
from typing import Any

from transformers import TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import sort_checkpoints

from paft.checkpoint.internal import ReplicaRanks
from paft.integrations import resuming


def is_whole(folder: Any) -> bool:
    """The library writes this file last."""
    try:
        TrainerState.load_from_json(str(Path(folder, TRAINER_STATE_NAME)))
    except (OSError, ValueError):
        return False
    return True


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
