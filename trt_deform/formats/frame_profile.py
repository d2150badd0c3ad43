"""The frames that a whole detector's engine is built for, and its inputs' shapes for them."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from trt_deform.errors import InputError
from trt_deform.operators.frame import Layout
from trt_deform.operators.limits import MAX_BATCH, MAX_FRAME_SIDE

from . import onnx_file, shapes, size_rules
from .detector import INPUT, LAYOUT, Description
from .frames import words_for
from .shapes import Bounds, Range, RangeLike, spell

#: A pixel's bytes in the smallest frame, the usual one and the largest: grey, RGB and RGBA.
_PIXEL_BYTES = (1, 3, 4)


def plan(
    source: Path, description: Description, given: Mapping[str, RangeLike], batch: int | None = None
) -> tuple[dict[str, Range], Range]:
    """Each input's range, and the smallest, usual and largest frames, as N x H x W x 3.

    `given` has frames; or a packed model's own N x words, and then the frames are not known.
    """
    fixed = (onnx_file.input_shapes(source).get(INPUT) or (-1,))[0]
    rules = size_rules.read(source).get(INPUT, {})
    least = fixed if fixed > 0 else rules.get(0, size_rules.Rule()).smallest
    found = _wanted(description, given)
    low, usual, high = (shape[0] for shape in found)
    if high == 1:  # such shapes speak of a frame, whatever the batch
        usual = high = batch or least
    if batch not in (None, high):
        raise InputError(f"The batch is {batch}, and the shapes say {high}.", "Give only one.")
    if fixed > 0 and high != fixed:
        raise InputError(
            f"{source} was exported for a batch of {fixed}, not {high}.",
            "Build it for that batch, or export it with `--dynamic 0`.",
        )
    if high > MAX_BATCH:
        raise InputError(f"A batch of {high:,} exceeds the limit of {MAX_BATCH:,} frames.")
    batches = (max(n, min(least, high)) for n in (low, usual, high))
    found = tuple((n, *shape[1:]) for n, shape in zip(batches, found))
    for shape in found:
        size_rules.check(INPUT, rules, shape)
    is_frames = len(found[0]) == 4
    ranges = {INPUT: _in_words(found) if description.packed and is_frames else found}
    shapes.check_range(INPUT, (-1,) * len(ranges[INPUT][0]), ranges[INPUT])
    if description.packed:
        ranges[LAYOUT] = tuple((shape[0], len(Layout._fields)) for shape in found)
    return ranges, found if is_frames else ()


def _wanted(description: Description, given: Mapping[str, RangeLike]) -> Range:
    """The range of `frame` as it is given, with the description's where it is not."""
    if description.packed and LAYOUT in given:
        if len(given) == 1:
            raise InputError(
                f"The shapes of {LAYOUT!r} follow from those of {INPUT!r}.",
                "Give a batch, or frames such as 4x1080x1920x3.",
            )
        given = _without_layout(given)
    stated = [shapes.as_range(INPUT, value) for value in given.values()]
    in_words = description.packed and any(len(each[0]) == 2 for each in stated)
    default = description.frame_shapes()
    if given:  # with no usual batch among them, it is the largest
        default = default[0], (MAX_BATCH, *default[1][1:]), default[2]
    given = shapes.or_default(given, INPUT, _in_words(default) if in_words else default)
    given = given.named([INPUT]) if isinstance(given, Bounds) else shapes.by_name(given, [INPUT])
    found = shapes.as_range(INPUT, given[INPUT])
    _check_frames(found, in_words)
    shapes.check_range(INPUT, (-1,) * len(found[0]), found)
    return found


def _without_layout(given: Mapping[str, RangeLike]) -> Mapping[str, RangeLike]:
    if isinstance(given, Bounds):
        return Bounds(*({n: s for n, s in each.items() if n != LAYOUT} for each in given.options))
    return {name: value for name, value in given.items() if name != LAYOUT}


def _in_words(frames: Range) -> Range:
    return tuple((n, words_for(h * w * size)) for (n, h, w, _), size in zip(frames, _PIXEL_BYTES))


def _check_frames(found: Range, in_words: bool) -> None:
    for shape in found:
        is_frame = len(shape) == 4 and shape[3] == 3 and max(shape[1:3]) <= MAX_FRAME_SIDE
        if not (len(shape) == 2 if in_words else is_frame) or min(shape) < 1:
            raise InputError(
                f"A whole detector cannot be built for {spell(shape)}.",
                f"Give frames as batch x height x width x 3, with sides up to {MAX_FRAME_SIDE}, "
                "such as 1x1080x1920x3.",
            )
