"""The frames that a whole detector's engine is built for, and its inputs' shapes for them."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping

from trt_deform.errors import InputError
from trt_deform.operators.frame import Layout
from trt_deform.operators.limits import MAX_FRAME_SIDE

from . import onnx_file, shapes, size_rules
from .detector import INPUT, LAYOUT, Description
from .frames import words_for
from .shapes import Bounds, Range, RangeLike, spell

#: A pixel's bytes in the smallest frame, the usual one and the largest: grey, RGB and RGBA.
_PIXEL_BYTES = (1, 3, 4)
#: CUDA's limit on the third axis of a grid, along which the frame kernel has the batch.
MAX_BATCH = 65535


def plan(
    source: Path, description: Description, given: Mapping[str, RangeLike], batch: int | None = None
) -> tuple[dict[str, Range], Range]:
    """Each input's range, and the smallest, usual and largest frames, as N x H x W x 3.

    `given` has frames; or a packed model's own N x words, and then the frames are not known.
    """
    fixed = onnx_file.input_shapes(source).get(INPUT, (-1,))[0]
    rules = size_rules.read(source).get(INPUT, {})
    least = fixed if fixed > 0 else rules.get(0, size_rules.Rule()).smallest
    # With no usual batch given, it is the largest.
    batches = 1, MAX_BATCH, 1
    frames = tuple((n, *shape[1:]) for n, shape in zip(batches, description.frame_shapes()))
    options = given.options if isinstance(given, Bounds) else [given]
    if description.packed:  # the layouts follow from the frames
        options = [{name: v for name, v in each.items() if name != LAYOUT} for each in options]
    ranges = [shapes.as_range(INPUT, value) for each in options for value in each.values()]
    in_words = description.packed and any(len(each[0]) == 2 for each in ranges)
    default = _in_words(frames) if in_words else frames
    wanted = Bounds(*options) if isinstance(given, Bounds) else options[0]  # type: ignore[arg-type]
    wanted = shapes.or_default(wanted, INPUT, default)
    wanted = wanted.named([INPUT]) if isinstance(wanted, Bounds) else wanted
    found = shapes.as_range(INPUT, shapes.by_name(wanted, [INPUT])[INPUT])
    _check_frames(found, in_words)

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
    low = max(low, min(least, high))
    found = tuple((n, *s[1:]) for n, s in zip((low, min(max(usual, low), high), high), found))
    for shape in found:
        size_rules.check(INPUT, rules, shape)
    shapes.check_range(INPUT, (-1,) * len(default[0]), found)
    if not description.packed:
        return {INPUT: found}, found
    layouts = tuple((shape[0], len(Layout._fields)) for shape in found)
    if in_words:
        return {INPUT: found, LAYOUT: layouts}, ()
    return {INPUT: _in_words(found), LAYOUT: layouts}, found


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
