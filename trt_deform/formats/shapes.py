"""Shapes as people type them, and the range of shapes that an engine is built for."""

from __future__ import annotations

import logging
import operator
import re
import shlex
from typing import Any, Callable, Dict, Iterable, Mapping, Sequence, Tuple, TypeVar, Union

import numpy as np

from trt_deform.errors import InputError
from trt_deform.files import PathLike

from . import examples, size_rules

Shape = Tuple[int, ...]
Range = Tuple[Shape, ...]  # smallest, usual, largest
ShapeLike = Union[str, Sequence[int]]  # "1x3x8x8" or (1, 3, 8, 8)
RangeLike = Union[ShapeLike, Sequence[ShapeLike]]  # one shape, or three
_Value = TypeVar("_Value")

MAX_ELEMENTS = 2**31 - 1
TYPES = ("bool", "uint8", "int8", "int32", "int64", "float32")
_ITEM = re.compile(r"(?:([^,]+):)?(\d{1,18}(?:[xX×,]\d{1,18})*)(?::([a-z]\w*))?(?:,(?!$)|$)")
_log = logging.getLogger("trt_deform")


def spell(shape: Sequence[int]) -> str:
    return "x".join(str(size) if size >= 0 else "?" for size in shape) or "a scalar"


def parse(text: str) -> dict[str, Shape]:
    """Read `x:1x3x8x8,y:1,4`. A shape without a name gets "", which `by_name` resolves."""
    shapes, types = parse_typed(text)
    if types:
        raise InputError(
            f"Cannot read the shapes {text!r}: only export's --shapes take a type.", "Leave it out."
        )
    return shapes


def parse_typed(text: str) -> tuple[dict[str, Shape], dict[str, str]]:
    """The shapes, and the types of those that have one, as in `ids:1x16:int64`."""
    shapes: dict[str, Shape] = {}
    types = {}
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
        if match.group(3) not in (None, *TYPES):
            raise InputError(f"Unknown type in {text!r}.", f"Use one of {', '.join(TYPES)}.")
        if match.group(3):
            types[name] = match.group(3)
        rest = rest[match.end() :]
        if not rest:
            return shapes, types


def by_name(
    given: Mapping[str, _Value], names: Sequence[str], likely: Sequence[str] = ()
) -> dict[str, _Value]:
    """`given`, with the name "" resolved; unknown names are refused.

    "" is the only input that is not named, or else the only such one among `likely`.
    """
    left = [name for name in names if name not in given]
    if "" in given and not left:
        raise InputError("A shape has no name, and every input has one already.", "Leave one out.")
    if len(left) > 1:
        left = [name for name in left if name in likely]
    named = {left[0] if not key and len(left) == 1 else key: v for key, v in given.items()}
    for name in named:
        if name not in names:
            what = f"There is no input {name!r}" if name else "An input's name is missing"
            raise InputError(f"{what}: the inputs are {', '.join(names)}.", "Use those names.")
    return named


def resolved(
    given: str | Mapping[str, ShapeLike] | None, declared: Mapping[str, Shape | None]
) -> dict[str, Shape]:
    """One shape for each input that `given` names. `declared` has -1 for a dynamic axis."""
    if given is None:
        return {}
    if not isinstance(given, (str, Mapping)):
        raise InputError(
            f"shapes must be text, or shapes by name; got {type(given).__name__}.",
            'Pass shapes="x:1x3x640x640" or shapes={"x": (1, 3, 640, 640)}.',
        )
    dynamic = [name for name, shape in declared.items() if shape is None or -1 in shape]
    values: Mapping[str, ShapeLike] = parse(given) if isinstance(given, str) else given
    found = {}
    for name, value in by_name(values, list(declared), dynamic).items():
        shapes = as_range(name, value)
        fixed = declared[name]
        check_range(name, (-1,) * len(shapes[0]) if fixed is None else fixed, shapes)
        if len(set(shapes)) > 1 or 0 in shapes[0]:
            raise InputError(
                f"Cannot use {value!r} as the shape of {name!r}.",
                "Give one shape, with no size of zero.",
            )
        found[name] = shapes[0]
    return found


class Bounds(Dict[str, Range]):
    """Each input's range, from the smallest, usual and largest shapes as three options give them.

    A missing usual shape is the largest, and a missing bound is the usual shape.
    """

    def __init__(
        self, low: Mapping[str, Shape], usual: Mapping[str, Shape], high: Mapping[str, Shape]
    ) -> None:
        self.options = low, usual, high
        for name, shape in {**low, **high, **usual}.items():
            self[name] = low.get(name, shape), shape, high.get(name, shape)

    def named(self, names: Sequence[str]) -> Bounds:
        """One option may name an input where another does not, so each is resolved by itself."""
        return Bounds(*(by_name(option, names, list(self)) for option in self.options))


def or_default(
    given: Mapping[str, RangeLike], name: str, default: Range
) -> Mapping[str, RangeLike]:
    """For a model of one input: `default`, with any bounds that are given without a usual shape."""
    if not given:
        return {name: default}
    if not isinstance(given, Bounds):
        return given
    low, usual, high = (option.get(name) for option in given.named([name]).options)
    if usual or any(bound and len(bound) != len(default[1]) for bound in (low, high)):
        return given
    low = low or tuple(map(min, default[0], high or default[0]))
    high = high or tuple(map(max, default[2], low))
    return {name: (low, tuple(map(min, map(max, default[1], low), high)), high)}


def profile(
    onnx_path: PathLike,
    declared: Mapping[str, Shape],
    given: Mapping[str, RangeLike],
    rules: size_rules.Rules | None = None,
) -> dict[str, Range]:
    """The range of each input: as given, or fixed by the model, or spanning its examples.

    Given shapes must obey the model's `rules`, and the examples' are brought within them.
    """
    names, rules = list(declared), rules or {}
    given = given.named(names) if isinstance(given, Bounds) else by_name(given, names)
    ranges = {name: as_range(name, value) for name, value in given.items()}
    missing = [n for n, shape in declared.items() if n not in ranges and -1 in shape]
    if missing:
        spans = {name: span(onnx_path, name, np.shape) for name in missing}
        for name in rules.keys() & spans.keys():
            spans[name] = tuple(size_rules.fitted(rules[name], shape) for shape in spans[name])
        _log.warning(
            "No shapes given: building for the examples' (%s).",
            "; ".join(f"{name} {spell_range(shapes)}" for name, shapes in spans.items()),
        )
        ranges.update(spans)
    ranges = {name: ranges.get(name, (shape,) * 3) for name, shape in declared.items()}
    for name, shapes in ranges.items():
        check_range(name, declared[name], shapes)
        for shape in shapes:
            size_rules.check(name, rules.get(name, {}), shape)
    return ranges


def span(onnx_path: PathLike, name: str, measure: Callable[[np.ndarray], Iterable[int]]) -> Range:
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


def as_range(name: str, value: Any) -> Range:
    """`value` should be a RangeLike, but is whatever the user gave."""

    def shape(item: ShapeLike) -> Shape:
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


def check_range(name: str, declared: Shape, shapes: Range) -> None:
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
