"""The frames that `trt-deform bench` times a whole detector on."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats import engine_file, frames
from trt_deform.formats.detector import INPUT, LAYOUT, Description
from trt_deform.formats.examples import Case
from trt_deform.formats.shapes import Shape, by_name, spell
from trt_deform.operators.limits import MAX_FRAME_SIDE
from trt_deform.runtime.engine import Engine


def pictures(
    engine: Engine, shapes: Mapping[str, Shape], cases: Sequence[Case]
) -> tuple[list[np.ndarray], str]:
    """A batch of uint8 [H, W, 3], and its origin. Its contents decide the decoding's time."""
    batch, height, width, _ = _shape(engine, by_name(shapes, [INPUT]).get(INPUT))
    own = [case.inputs for case in cases if case.inputs.keys() == engine.inputs.keys()]
    saved = [each for arrays in own[:batch] for each in frames.frames_in(arrays) if each.size]
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3))
    chosen = saved[:batch] or [noise]
    resized = [frames.nearest(each.astype(np.uint8), (height, width)) for each in chosen]
    return [resized[n % len(resized)] for n in range(batch)], "example" if saved else "random"


def inputs(engine: Engine, batch: Sequence[np.ndarray], order: str) -> dict[str, np.ndarray]:
    spec = engine.inputs[INPUT]
    if LAYOUT not in engine.inputs:
        return {INPUT: np.stack(batch).astype(spec.dtype)}
    return frames.packed(batch, order, spec.range[0][1])


def _shape(engine: Engine, given: Shape | None) -> Shape:
    spec = engine.inputs[INPUT]
    if LAYOUT not in engine.inputs:
        spec.check_shape(given or spec.range[1])
        return given or spec.range[1]
    (least, fewest), (usual, _), (batch, most) = spec.range
    if given is None:
        record = engine_file.read_record(engine.path)
        size = record.frames[1][1:3] if record and record.frames else Description.opt_frame
        factor = min(math.sqrt(16 * (most // 4) / (3 * math.prod(size))), 1)
        given = usual, *(max(int(side * factor), 1) for side in size), 3
    is_frame = len(given) == 4 and given[3] == 3 and 0 < min(given) <= max(given) <= MAX_FRAME_SIDE
    if not (
        is_frame and spec.fits((given[0], max(frames.words_for(math.prod(given[1:])), fewest)))
    ):
        batches = f"{least} to {batch}" if least < batch else batch
        raise InputError(
            f"Cannot time frames of {spell(given)}: {engine.path} takes a batch of {batches}, with "
            f"up to {4 * most:,} bytes in a frame.",
            f"Give such frames as batch x height x width x 3, as in --shapes {usual}x480x640x3.",
        )
    return given
