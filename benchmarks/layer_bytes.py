"""The bytes that an engine's layer reads and writes, from the inspector's description of it.

Each tensor and weight counts once. What a Myelin region passes between its own kernels is not
described, so a region's figure is too low.
"""

from __future__ import annotations

import math
import re
from typing import Any, Mapping

_SIZES = {
    "int64": 8,
    **dict.fromkeys(("fp32", "float", "int32"), 4),
    **dict.fromkeys(("fp16", "half", "bf16", "bfloat16"), 2),
    **dict.fromkeys(("int8", "uint8", "fp8", "bool"), 1),
}
_WIDTHS = {"two": 2, "four": 4, "sixteen": 16, "thirty-two": 32}


def moved(layer: Mapping[str, Any] | str) -> int | None:
    """None if a shape or a type is not described."""
    if isinstance(layer, str):
        return None
    if str(layer.get("LayerType")).lower() in ("noop", "constant"):  # which launch nothing
        return 0
    sizes = list(map(_tensor_bytes, [*layer.get("Inputs", ()), *layer.get("Outputs", ())]))
    for part in (layer.get("Weights"), layer.get("Bias")):
        if isinstance(part, dict) and part["Count"]:
            sizes.append(_element_bytes(part["Type"]) * part["Count"] or None)
    return None if None in sizes or not sizes else sum(filter(None, sizes))


def _element_bytes(described: str) -> int:
    return next((_SIZES[w] for w in re.findall(r"\w+", described.lower()) if w in _SIZES), 0)


def _tensor_bytes(tensor: Mapping[str, Any]) -> int | None:
    shape = list(tensor["Dimensions"])
    described = tensor.get("Format/Datatype") or tensor.get("Datatype", "")
    if not (size := _element_bytes(described)) or min(shape, default=0) < 0:
        return None
    padded = re.search(r"channel % (\d+)", described)
    width = int(padded[1]) if padded else _WIDTHS.get(described.lower().partition(" wide")[0], 1)
    if len(shape) >= 3:
        shape[-3] += -shape[-3] % width
    return size * int(math.prod(shape))
