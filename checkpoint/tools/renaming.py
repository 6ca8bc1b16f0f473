"""``--rename OLD=NEW``: move an entry of an import, or else change its models' keys."""

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import CheckpointError, listing


def rename(state: dict[str, Any], old: str, new: str, is_weights: Callable[[Any], bool]) -> None:
    flag, dicts = f"--rename {old}={new}", dict(_dicts(state, (), is_weights))
    for path, holder in dicts.items():
        for key in list(holder) if not is_weights(holder) else ():
            if old.strip("/") in ("/".join(parts := (*path, str(key))), ".".join(parts)):
                return _move(state, (*path, key), new, flag)
    models = {path: holder for path, holder in dicts.items() if is_weights(holder)}
    where, _, old = old.rpartition("/")
    models = {path: each for path, each in models.items() if where in ("", "/".join(path))}
    old, new = old.strip("."), new.rpartition("/")[2].strip(".")
    keys = [f".{key}." for each in models.values() for key in each]
    if not old or not any(f".{old}." in key for key in keys):
        raise CheckpointError(
            f"{flag}: there is no such entry, and no model's key has that part; the entries are "
            f"{listing(list(state), most=20)}"
        )
    leading = any(key.startswith(f".{old}.") for key in keys)

    def changed(key: str) -> str:
        if leading and not f"{key}.".startswith(f"{old}."):
            return key
        return f".{key}.".replace(f".{old}.", f".{new}." if new else ".", 1)[1:-1]

    for model in models.values():
        renamed = {changed(key): tensor for key, tensor in model.items()}
        if len(renamed) < len(model) or "" in renamed:
            raise CheckpointError(f"{flag} would give two tensors one key, or one none")
        model.clear()
        model.update(renamed)
    return None


def _dicts(
    value: Any, path: tuple[str, ...], is_weights: Callable[[Any], bool]
) -> Iterator[tuple[tuple[str, ...], dict[Any, Any]]]:
    if isinstance(value, dict):
        yield path, value
    if isinstance(value, dict | list) and not is_weights(value):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _dicts(child, (*path, str(key)), is_weights)


def _move(state: dict[str, Any], source: tuple[Any, ...], new: str, flag: str) -> None:
    holders: list[Any] = [state]
    for part in source[:-1]:
        held = holders[-1]
        holders.append(held[part] if isinstance(held, dict) and part in held else held[int(part)])
    value = holders[-1].pop(source[-1])
    for holder, part, child in reversed(list(zip(holders, source, holders[1:], strict=False))):
        if not child and isinstance(holder, dict):
            holder.pop(part, None)
    *above, last = new.strip("/").split("/")
    place: Any = state
    for part in above:
        place = place.setdefault(part, {}) if isinstance(place, dict) else None
    if not last or not isinstance(place, dict) or last in place:
        raise CheckpointError(f"{flag}: give a name that is free, or --skip what has it")
    place[last] = value
