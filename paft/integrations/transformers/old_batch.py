"""Notices a checkpoint of the library that was made with another global batch.

It has a step and an epoch, and the library goes by the step alone. So the same script on more
replicas than it had processes would pass over samples, or all the steps that are left.
"""

from typing import Any

from paft.training.errors import JobError


def require_steps(trainer: Any, step: int, microbatches: int, length: int) -> None:
    """``length`` is the microbatches of an epoch."""
    args, epoch = trainer.args, trainer.state.epoch or 0
    is_early = 0 < epoch < args.num_train_epochs - microbatches / length
    if args.max_steps <= 0 and step >= trainer.state.max_steps and is_early:
        raise JobError(
            f"the checkpoint is at epoch {epoch:.2f} of {args.num_train_epochs:g}, but with "
            f"{microbatches} microbatches a step its step {step} is past the end. "
            + _advice(epoch, step, length)
        )


def jump(state: Any, microbatches: int, place: tuple[int, int, int]) -> str:
    """What to say if the job's place in the data is over a step from the trainer's epoch."""
    epoch, before, length = place
    now, then = epoch + before / length, state.epoch
    if not (then and state.global_step) or abs(now - then) <= microbatches / length:
        return ""
    return (
        f"the checkpoint is at epoch {then:.2f}, but with {microbatches} microbatches a step the "
        f"job goes on from epoch {now:.2f}. {_advice(then, state.global_step, length)}"
    )


def _advice(epoch: float, step: int, length: int) -> str:
    return (
        "To keep its global batch, give microbatches= its processes times their accumulation "
        f"steps, which seems to be {max(1, round(epoch * length / step))}"
    )
