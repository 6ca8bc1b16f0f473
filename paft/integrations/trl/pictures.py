"""Pillow's images as plain values, for the completions of a model that sees to travel."""

import sys
from collections.abc import Callable
from io import BytesIO
from typing import Any

_KEY = "paft:image"


def packed(value: Any) -> Any:
    pillow = sys.modules.get("PIL.Image")

    def pack(part: Any) -> Any:
        if not (pillow and isinstance(part, pillow.Image)):
            return part
        part.save(file := BytesIO(), "TIFF", compression="tiff_adobe_deflate")  # any mode, no loss
        return {_KEY: file.getvalue()}

    return _changed(value, pack)


def unpacked(value: Any) -> Any:
    def unpack(part: Any) -> Any:
        if not (type(part) is dict and _KEY in part):
            return part
        from PIL import Image

        return Image.open(BytesIO(part[_KEY])).copy()

    return _changed(value, unpack)


def _changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if (new := change(value)) is not value:
        return new
    if type(value) is dict:
        return {key: _changed(part, change) for key, part in value.items()}
    if type(value) is list and value and type(value[0]) not in (int, float):
        return [_changed(part, change) for part in value]
    return value
