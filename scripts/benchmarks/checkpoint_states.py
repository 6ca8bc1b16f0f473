"""Two AdamW states of distilgpt2, ten steps apart, and a live model and optimizer to hold them."""

import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import safetensors.torch
import torch
from torch import nn

Tensors = dict[str, torch.Tensor]
"""By "KIND/PARAMETER", where the kind is weight, exp_avg or exp_avg_sq."""

MODEL = "distilbert/distilgpt2"
STEPS = (20, 30)
LEARNING_RATE, BATCH, TOKENS = 5e-5, 4, 128
MOMENTS = ("exp_avg", "exp_avg_sq")


class Live:
    """The same tree of modules as the model has, but needing neither its code nor a download."""

    def __init__(self, tensors: Tensors, device: str) -> None:
        self.model = nn.Module()
        own = {key: tensor.to(device, copy=True) for key, tensor in tensors.items()}
        names = [key.removeprefix("weight/") for key in tensors if key.startswith("weight/")]
        for name in names:
            *parents, last = name.split(".")
            module = self.model
            for part in parents:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = getattr(module, part)
            module.register_parameter(last, nn.Parameter(own[f"weight/{name}"]))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE)
        for name, parameter in self.model.named_parameters():
            moments = {kind: own[f"{kind}/{name}"] for kind in MOMENTS}
            self.optimizer.state[parameter] = {"step": torch.tensor(float(STEPS[0])), **moments}
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.nbytes = sum(tensor.nbytes for tensor in tensors.values())

    def held(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Aliases, which a training script would not keep across a save."""
        return _held(self.model, self.optimizer)

    def dicts(self) -> dict[str, object]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def become(self, tensors: Tensors) -> None:
        for key, live in self.held():
            live.copy_(tensors[key])

    def check(self, tensors: Tensors) -> None:
        for key, live in self.held():
            if not torch.equal(live.cpu(), tensors[key]):
                raise SystemExit(f"{key} was not restored")


def _held(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        yield f"weight/{name}", parameter.detach()
        for kind in MOMENTS:
            yield f"{kind}/{name}", optimizer.state[parameter][kind]


def fine_tuned(cache: Path) -> list[Tensors]:
    """Trained on the Python language reference, which comes with Python, and then cached."""
    paths = [cache / f"distilgpt2-step-{step}.safetensors" for step in STEPS]
    if not all(path.exists() for path in paths):
        _fine_tune(dict(zip(STEPS, paths, strict=True)))
    return [{k: t.clone() for k, t in safetensors.torch.load_file(p).items()} for p in paths]


def _fine_tune(paths: dict[int, Path]) -> None:
    import transformers

    print(f"Fine-tuning {MODEL} for {max(paths)} steps, once...", flush=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)
    text = torch.tensor(tokenizer("\n".join(topics.values()))["input_ids"])
    windows = text.unfold(0, TOKENS, TOKENS)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for step in range(1, max(paths) + 1):
        batch = windows[torch.randint(len(windows), [BATCH])]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in paths:
            partial = paths[step].with_suffix(f".{os.getpid()}")
            safetensors.torch.save_file(dict(_held(model, optimizer)), partial)
            partial.replace(paths[step])


def random_like(shapes: dict[str, tuple[int, ...]]) -> list[Tensors]:
    """Two states of random numbers, of which the second has moved a little."""
    torch.manual_seed(0)
    first = {
        f"{kind}/{name}": torch.randn(shape)
        for name, shape in shapes.items()
        for kind in ("weight", *MOMENTS)
    }
    return [first, {k: t + 1e-2 * torch.randn_like(t) for k, t in first.items()}]


def distilgpt2_shapes() -> dict[str, tuple[int, ...]]:
    width = 768
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for block in range(6):
        for name, shape in {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, 4 * width),
            "mlp.c_proj": (4 * width, width),
        }.items():
            shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    return {f"transformer.{name}": shape for name, shape in shapes.items()}
