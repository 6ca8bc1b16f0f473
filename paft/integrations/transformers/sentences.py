"""What sentence-transformers' trainers set up at first use, which not every replica would reach."""

from typing import Any

from torch import nn


def set_up(trainer: Any, wrapped: nn.Module) -> None:
    """``wrapped`` is the model as it trains, perhaps under DDP."""
    if not hasattr(trainer, "override_model_in_loss"):
        return
    getattr(trainer.model, "similarity_fn_name", None)  # which chooses the function
    for loss in trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]:
        if getattr(loss, "model", wrapped) is not wrapped:
            trainer.override_model_in_loss(loss, wrapped)
