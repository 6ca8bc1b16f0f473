"""The user's models, optimizers and other state, taken together."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from paft.checkpoint import image
from paft.collectives.digest import digest
from paft.training.buffers import Buffers
from paft.training.errors import JobError
from paft.training.freezing import Freezing

T = TypeVar("T")


class Trainee:
    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Mapping[str, Optimizer],
        state: Mapping[str, object],
    ) -> None:
        self.models = _several("model", model, nn.Module)
        self.optimizers = _several("optimizer", optimizer, Optimizer)
        for name, value in state.items():
            if name in ("model", "optimizer"):
                raise ValueError(f"state[{name!r}] clashes with the job's own {name}; rename it")
            if not isinstance(value, dict) and not hasattr(value, "load_state_dict"):
                raise TypeError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be updated in "
                    "place; give an object with state_dict and load_state_dict, or a dict"
                )
        self.state: dict[str, object] = {"model": model, "optimizer": optimizer, **state}
        # FSDP2 swaps a module's parameters for gathered ones while it computes, and leaves those
        # in place after an evaluation. So they are taken once, from a sharded model.
        for module in (part for model in self.models for part in model.modules()):
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()  # type: ignore[operator]
        self.parameters: list[Tensor] = list(
            dict.fromkeys(p for model in self.models for p in model.parameters())
        )
        others = list(_leaves(state))
        self._adopt_parameters_in(others)
        self._check_schedulers(others)
        if not self.parameters:
            raise ValueError("the model has no parameters")
        self.buffers = Buffers(self.models + [m for m in others if isinstance(m, nn.Module)])
        self.device: torch.device = self.parameters[0].device
        self.freezing = Freezing(self.parameters)
        self.fingerprint = self._fingerprint()
        written = {tensor.data_ptr() for tensor in self.buffers.live()}
        self._steady = [p for p in self.parameters if p.data_ptr() not in written]

    def versions(self) -> list[int]:
        return [parameter._version for parameter in self._steady]

    def require_unchanged(self, versions: list[int]) -> None:
        """From a step's start until its commit, parameters are read in the background."""
        if versions != self.versions():
            raise JobError(
                "a parameter was changed between the start of a step and its inner loop, when "
                "checkpoints and healing read them; move that change after optimizer.step()"
            )

    def _fingerprint(self) -> str:
        """Equal for equal architectures, whatever their values."""
        shapes = [
            (name, tuple(tensor.shape), str(tensor.dtype))
            for model in self.models
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        ]
        trained = [p.requires_grad for p in self.parameters]
        code = xxh3_64_hexdigest(repr((shapes, trained)).encode())[:8]
        return f"{sum(p.numel() for p in self.parameters):,} parameters (layout {code})"

    def options(self) -> Iterator[tuple[str, str]]:
        for number, optimizer in enumerate(self.optimizers):
            label = f"optimizer {number}" if number else "the optimizer"
            yield label, type(optimizer).__name__
            for name in optimizer.defaults:
                values = [group.get(name) for group in optimizer.param_groups]
                if all(isinstance(value, int | float | tuple) for value in values):
                    yield f"{name} of {label}", ", ".join(map(str, values))

    def digest(self, *, whole: bool) -> int:
        """Without ``whole``, only of the tensors that a forward pass leaves alone."""
        header, tensors = image.capture(self.state, copy=False)
        if whole:
            return digest(tensors) ^ xxh3_64_intdigest(header) >> 1
        written = {tensor.data_ptr() for tensor in self.buffers.live()}
        return digest([tensor for tensor in tensors if tensor.data_ptr() not in written])

    def _adopt_parameters_in(self, others: list[object]) -> None:
        """An optimizer may also train parameters in ``state``, but none that nothing stores."""
        known = dict.fromkeys(self.parameters)
        stored: set[Tensor] = {
            p for m in others if isinstance(m, nn.Module) for p in m.parameters()
        }
        stored.update(value for value in others if isinstance(value, Tensor))
        for optimizer in self.optimizers:
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                if parameter not in known and parameter not in stored:
                    raise ValueError(
                        f"the optimizer trains a parameter of shape {list(parameter.shape)} that "
                        "is not in the model; make the optimizer after sharding or wrapping the "
                        "model, or pass every module: Job({'a': a, 'b': b}, ...)"
                    )
                known[parameter] = None
        self.parameters = list(known)

    def _check_schedulers(self, others: list[object]) -> None:
        # A scheduler that is left out would start again from its first rate on a healed replica.
        scheduled = {id(getattr(value, "optimizer", None)) for value in others}
        opaque = any(
            hasattr(value, "load_state_dict")
            and any(
                isinstance(part, LRScheduler) for part in _leaves(getattr(value, "__dict__", {}))
            )
            for value in others
        )
        for optimizer in self.optimizers:
            has_scheduler = hasattr(optimizer.step, "_wrapped_by_lr_sched")
            if has_scheduler and id(optimizer) not in scheduled and not opaque:
                raise ValueError(
                    "the optimizer has a learning-rate scheduler that is not in `state`, so it "
                    "would not survive a fault; pass state={'scheduler': scheduler}"
                )


def _several(name: str, given: T | Mapping[str, T], kind: type[Any]) -> list[T]:
    values = list(given.values()) if isinstance(given, Mapping) else [given]
    if not values or not all(isinstance(value, kind) for value in values):
        raise TypeError(
            f"{name} must be a torch {kind.__name__} or a dict of them, not {type(given).__name__}"
        )
    return values


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
