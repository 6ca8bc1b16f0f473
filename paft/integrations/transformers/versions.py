"""Stops at the import if the installed transformers has another loop than the adapter drives."""

import transformers

OLDEST, NEWEST = "5.10", "5.27"  # that have been tried
_REPLACED = (
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "_evaluate",
    "_save_checkpoint",
    "_finalize_training",
    "_track_num_input_tokens",
    "_load_rng_state",
    "_load_best_model",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_save_optimizer_and_scheduler",
    "_push_from_checkpoint",
    "_inner_training_loop",
    "get_batch_samples",
)


def check() -> None:
    found = transformers.__version__
    lacks = [name for name in _REPLACED if not hasattr(transformers.Trainer, name)]
    if lacks or _numbers(found) < _numbers(OLDEST):
        why = f", whose Trainer has no {lacks[0]}" if lacks else ""
        raise ImportError(
            f"paft cannot drive transformers {found}{why}; {OLDEST} to {NEWEST} work: "
            f"pip install 'transformers>={OLDEST},<={NEWEST}.99'"
        )


def _numbers(version: str) -> list[int]:
    return list(map(int, version.split(".")[:2]))


check()
