"""Find each of a script's objects in an import, whose author named and nested them in any way."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from .. import private
from ..errors import CheckpointError, listing
from ..state import objects, values
from ..state.layout import KEPT, OWN, Node, TensorInfo

Path = tuple[Any, ...]

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
# These say what kind of thing an entry is, which its contents show too, and not which one.
_OF_KIND = re.compile(r"states?|dicts?|sd|weights|models?|net(work)?s?|opt\w*|sched\w*|lr|0")
_AVERAGED = re.compile(r"ema|swa|avg|averag\w+")


def arranged(
    entries: Mapping[str, Node], infos: Mapping[str, TensorInfo], state: Mapping[str, object]
) -> dict[str, Node]:
    """The entries, with a node in each place of `state`. It is `KEPT` where there is none."""
    live = dict(_places({name: value for name, value in state.items() if name != OWN}, ()))
    stored = dict(_nodes({name: node for name, node in entries.items() if name != OWN}, ()))
    # torchtitan puts the model's keys beside the other entries.
    if loose := {k: node for k, node in entries.items() if "." in k and _is_tensor(node)}:
        stored["model",] = stored.get(("model",), values.mapping_node(loose))
    found = _Search(live, stored, infos).run()
    used = {path[0] for path in found.values()}
    nodes = {path: stored[source] for path, source in found.items()}
    placed = {name: _node(value, (name,), nodes) for name, value in state.items() if name != OWN}
    return {name: node for name, node in entries.items() if name not in used} | placed


class _Search:
    def __init__(
        self, live: dict[Path, Any], stored: dict[Path, Node], infos: Mapping[str, TensorInfo]
    ) -> None:
        self._live, self._stored, self._infos = live, stored, infos
        self._kinds = {path: _stored_kind(node) for path, node in stored.items()}
        self._wanted = {path: _live_kind(value) for path, value in live.items()}
        known = [path[:-1] for path, kind in self._kinds.items() if kind]
        self._wrapper = _words(common_start(known))  # such as "app"
        self._found: dict[Path, Path] = {}

    def run(self) -> dict[Path, Path]:
        for rule in (self._same_path, self._same_words, self._same_shapes, self._only_one):
            choices = {path: rule(path) for path in self._live if path not in self._found}
            for path, sources in choices.items():
                if len(sources) == 1 and list(choices.values()).count(sources) == 1:
                    self._found[path] = sources[0]
        for path in self._live.keys() - self._found.keys():
            alike = self._unused(path) if self._wanted[path] else self._same_words(path)
            if self._wanted[path] == "model" and path[0] != "model":
                alike = list(filter(self._has_shapes_of(path), alike))
            if alike:
                raise CheckpointError(
                    f"cannot tell which part of the import is {_spell(path)!r}: it has "
                    f"{listing([repr(_spell(each)) for each in alike])}. Import it again with "
                    f"--rename {_spell(alike[0])}={_spell(path)}, or --skip what is not needed"
                )
        if not self._found or any(p[0] == "model" and p not in self._found for p in self._live):
            ours, theirs = ([repr(_spell(p)) for p in side] for side in (self._live, self._stored))
            raise CheckpointError(
                f"the import has no weights for {listing(ours)}; it holds {listing(theirs)}"
            )
        return self._found

    def _unused(self, path: Path) -> list[Path]:
        """What is stored of its kind, and is no part of what something else has taken."""
        taken = self._found.values()
        return [
            source
            for source, kind in self._kinds.items()
            if self._wanted[path] in (kind, "")
            and not any(source[: len(other)] == other for other in taken)
        ]

    def _same_path(self, path: Path) -> list[Path]:
        inside = [each for each in self._unused(path) if each[: len(path)] == path]
        wraps = self._wanted[path] and inside and path not in inside
        return [path] if path in self._stored and not wraps else []

    def _same_words(self, path: Path) -> list[Path]:
        words = _words(path) - self._wrapper
        alike = [each for each in self._unused(path) if _words(each) - self._wrapper == words]
        if self._wanted[path]:
            return alike
        if not objects.is_stateful(live := self._live[path]):
            return [each for each in alike if each[-1] == path[-1]]
        keys = state.keys() if isinstance(state := objects.state_of(live), Mapping) else set()
        alike = self._unused(path) if keys and not alike else alike
        return [e for e in alike if (values.children(self._stored[e]) or {}).keys() == keys]

    def _same_shapes(self, path: Path) -> list[Path]:
        if self._wanted[path] not in ("model", "optimizer") or path[0] != self._wanted[path]:
            return []  # A second model, such as a teacher, has the shapes of the first.
        alike = list(filter(self._has_shapes_of(path), self._unused(path)))
        return [each for each in alike if "average" not in _words(each)] or alike

    def _only_one(self, path: Path) -> list[Path]:
        kind = self._wanted[path]
        return self._unused(path) if kind and (kind != "model" or path[0] == "model") else []

    def _has_shapes_of(self, path: Path) -> Callable[[Path], bool]:
        if isinstance(live := self._live[path], nn.Module):
            tensors = list(objects.module_state(live).values())
        else:
            tensors = [p for group in getattr(live, "param_groups", ()) for p in group["params"]]
        real = (t for t in tensors if isinstance(t, Tensor) and not nn.parameter.is_lazy(t))
        shapes = {(), *(tuple(tensor.shape) for tensor in real)}

        def has_them(source: Path) -> bool:
            names = values.tagged(self._stored[source], "tensor")
            return {(), *(self._infos[name].shape for name in names)} == shapes

        return has_them


def common_start(paths: Iterable[Sequence[Any]]) -> Path:
    alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in alike)


def _held(value: object) -> dict[Any, object] | None:
    """The items of a container that has objects in it."""
    if objects.is_stateful(value) or not any(objects.stateful_objects(value)):
        return None
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, Mapping) else None


def _places(held: Mapping[Any, object], above: Path) -> Iterator[tuple[Path, object]]:
    for key, value in held.items():
        inner = _held(value)
        yield from _places(inner, (*above, key)) if inner else [((*above, key), value)]


def _nodes(held: Mapping[Any, Node], above: Path) -> Iterator[tuple[Path, Node]]:
    for key, node in held.items():
        yield (*above, key), node
        if not _stored_kind(node) and len(inner := values.children(node) or {}) < 100:
            yield from _nodes(inner, (*above, key))


def _node(value: object, path: Path, nodes: Mapping[Path, Node]) -> Node:
    if not (held := _held(value)):
        return nodes.get(path, KEPT)
    inner = {key: _node(child, (*path, key), nodes) for key, child in held.items()}
    if isinstance(value, Mapping):
        return values.mapping_node(inner)
    return [*inner.values()] if isinstance(value, list) else {"tuple": [*inner.values()]}


def _kind_by_keys(keys: Any) -> str:
    if any(str(key).partition(".")[0] == "param_groups" for key in keys):
        return "optimizer"
    return "scheduler" if "last_epoch" in keys or "_schedulers" in keys else ""


def _stored_kind(node: Node) -> str:
    held = values.children(node) or {}
    weights = (
        isinstance(key, str) and (_is_tensor(child) or key.endswith(private.EXTRA_STATE))
        for key, child in held.items()
    )
    return _kind_by_keys(held) or ("model" if held and all(weights) else "")


def _live_kind(value: object) -> str:
    if isinstance(value, nn.Module):
        return "model"
    state = objects.state_of(value) if objects.is_stateful(value) else None
    return _kind_by_keys(state) if isinstance(state, Mapping) else ""


def _is_tensor(node: Node) -> bool:
    return values.untag(node)[0] == "tensor"


def _words(path: Path) -> set[str]:
    words = (word.lower() for word in _WORD.findall(_spell(path)))
    return {"average" if _AVERAGED.fullmatch(w) else w for w in words if not _OF_KIND.fullmatch(w)}


def _spell(path: Path) -> str:
    return "/".join(map(str, path))
