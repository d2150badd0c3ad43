"""Shapes as people type them, and the range of shapes that an engine is built for."""

from __future__ import annotations

import logging
import operator
import re
import shlex
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from . import examples
from .errors import InputError
from .files import PathLike

Shape = Tuple[int, ...]
Range = Tuple[Shape, ...]  # smallest, usual, largest

MAX_ELEMENTS = 2**31 - 1
_ITEM = re.compile(r"(?:([^,]+):)?(\d{1,18}(?:[xX×,]\d{1,18})*)(?:,(?!$)|$)")
_log = logging.getLogger("trt_deform")


def spell(shape: Sequence[int]) -> str:
    return "x".join(str(size) if size >= 0 else "?" for size in shape) or "a scalar"


def parse(text: str) -> dict[str, Shape]:
    """Read `x:1x3x8x8,y:1,4`. A shape without a name, which is for the only input, gets ""."""
    shapes: dict[str, Shape] = {}
    rest = re.sub(r"\s*([,:])\s*", r"\1", text.strip())
    while True:
        match = _ITEM.match(rest)
        name = (match.group(1) or "").strip("'\"") if match else ""
        if not match or name in shapes:
            raise InputError(
                f"Cannot read the shapes {text!r}.",
                "Write NAME:1x3x640x640, once for each input, with commas between inputs.",
            )
        shapes[name] = tuple(map(int, re.split("[xX×,]", match.group(2))))
        rest = rest[match.end() :]
        if not rest:
            return shapes


def by_name(given: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """`given`, with the name "" resolved to the only input; unknown names are refused."""
    named = {names[0] if not key and len(names) == 1 else key: v for key, v in given.items()}
    for name in named:
        if name not in names:
            what = f"There is no input {name!r}" if name else "An input's name is missing"
            raise InputError(f"{what}: the inputs are {', '.join(names)}.", "Use those names.")
    return named


def profile(
    onnx_path: PathLike, declared: Mapping[str, Shape], given: Mapping[str, Any]
) -> dict[str, Range]:
    """The range of each input: as given, or fixed by the model, or spanning its examples."""
    ranges = {name: _as_range(name, v) for name, v in by_name(given, list(declared)).items()}
    missing = [n for n, shape in declared.items() if n not in ranges and -1 in shape]
    if missing:
        spans = {name: span(onnx_path, name, np.shape) for name in missing}
        _log.warning(
            "No shapes given: building for the examples' (%s).",
            "; ".join(f"{name} {spell_range(shapes)}" for name, shapes in spans.items()),
        )
        ranges.update(spans)
    ranges = {name: ranges.get(name, (shape,) * 3) for name, shape in declared.items()}
    for name, shapes in ranges.items():
        _check(name, declared[name], shapes)
    return ranges


def span(onnx_path: PathLike, name: str, measure: Any) -> Range:
    """The least, the first and the greatest `measure(array)` of an input among the examples."""
    saved, stale = examples.load_if_current(onnx_path)
    found = [measure(c.inputs[name]) for c in saved.cases if name in c.inputs] if saved else []
    if not found:
        path, option = examples.path_for(onnx_path), shlex.quote(f"{name}:1x3x640x640")
        raise InputError(
            f"The input {name!r} is dynamic, and "
            + (f"has no example. {stale}" if stale else f"{path} is not there to give an example."),
            f"Copy the one exported with the model, or give shapes, such as `--shapes {option}`.",
        )
    bounds = map(min, zip(*found)), found[0], map(max, zip(*found))
    return tuple(tuple(map(int, bound)) for bound in bounds)


def spell_range(shapes: Range) -> str:
    smallest, _, largest = shapes
    return spell(smallest) if smallest == largest else f"{spell(smallest)} to {spell(largest)}"


def _as_range(name: str, value: Any) -> Range:
    def shape(item: Any) -> Shape:
        return parse(item)[""] if isinstance(item, str) else tuple(map(operator.index, item))

    try:
        if isinstance(value, str) or all(isinstance(size, (int, np.integer)) for size in value):
            return (shape(value),) * 3
        smallest, usual, largest = value
        return shape(smallest), shape(usual), shape(largest)
    except (TypeError, ValueError, KeyError):
        raise InputError(
            f"Cannot use {value!r} as the shapes of {name!r}.",
            "Give one shape, or three: (smallest, usual, largest).",
        ) from None


def _check(name: str, declared: Shape, shapes: Range) -> None:
    for shape in shapes:
        fits = all(size >= 0 and fixed in (-1, size) for fixed, size in zip(declared, shape))
        if len(shape) != len(declared) or not fits:
            raise InputError(
                f"The model's input {name!r} is {spell(declared)}, which {shape} does not fit.",
                "Only the axes shown as ? can vary. Export with dynamic axes to free others.",
            )
    if any(not low <= usual <= high for low, usual, high in zip(*shapes)):
        raise InputError(
            f"The shapes of {name!r} are out of order: {', '.join(map(spell, shapes))}.",
            "On every axis, smallest ≤ usual ≤ largest.",
        )
    if np.prod(shapes[2], dtype=float) > MAX_ELEMENTS:
        raise InputError(
            f"The input {name!r} may be {spell(shapes[2])}; "
            f"the limit for a tensor is {MAX_ELEMENTS:,} elements.",
            "Use a smaller batch or image.",
        )
