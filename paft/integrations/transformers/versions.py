"""Stops at the import if the installed transformers has another loop than the adapter drives."""

import transformers

from paft.integrations.versions import require

_WORKS = "5.10", "5.27"
_REPLACED = (
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "_evaluate",
    "_save_checkpoint(model, trial)",
    "_finalize_training",
    "_track_num_input_tokens(inputs)",
    "_load_rng_state(checkpoint)",
    "_load_best_model()",
    "_load_from_checkpoint(resume_from_checkpoint)",
    "_load_optimizer_and_scheduler(checkpoint)",
    "_save_optimizer_and_scheduler(output_dir)",
    "_push_from_checkpoint",
    "_inner_training_loop",
    "get_batch_samples(epoch_iterator, num_batches, device)",
    "training_step(model, inputs, num_items_in_batch)",
)

require("transformers", transformers.__version__, _WORKS, {"transformers:Trainer": _REPLACED})
