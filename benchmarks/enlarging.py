"""A whole detector's saved example at a camera's size, with no network run for its reference."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from trt_deform import InputError
from trt_deform.formats import frames
from trt_deform.formats.examples import Case
from trt_deform.formats.shapes import Shape, spell
from trt_deform.operators.frame import Preprocess

#: Each round makes up for what the one before lost by clipping.
_ROUNDS = 3
#: The root mean square, in grey levels, by which the network's input may change.
_MOST_CHANGE = 0.5


def enlarged(case: Case, size: Shape) -> Case:
    """Its frames give the network the same input, so only the boxes' scale changes."""
    if not case.detector:
        raise InputError("Only a whole detector takes a frame.", "Leave out --frame.")
    own = frames.frames_in(case.inputs)
    keys = [(frame.shape, frame.tobytes()) for frame in own]  # a batch repeats its frames
    distinct = dict(zip(keys, own))
    large = {key: _enlarged(x, size, case.detector.preprocess) for key, x in distinct.items()}
    given = [large[key] for key in keys]
    factors = np.tile(np.divide(size, frames.sizes_in(case.inputs))[:, None, ::-1], 2)
    outputs = {**case.outputs, "boxes": case.outputs["boxes"] * factors}
    return replace(case, inputs=frames.inputs_for(given, case.detector), outputs=outputs)


def _enlarged(frame: np.ndarray, size: Shape, spec: Preprocess) -> np.ndarray:
    """Repeats the pixels, and adds the least that undoes the difference after resizing."""
    own, refusal = frame.shape[:2], f"The example of {spell(frame.shape[:2])} does not enlarge"
    place = spec.placement(*own)
    if place[:4] != spec.placement(*size)[:4]:
        raise InputError(f"{refusal} to {spell(size)}.", "Give a frame of its proportions.")
    old, (down, across) = (list(map(spec.weights, sides, place[2:4])) for sides in (own, size))
    # NumPy before 2.3 multiplies only contiguous matrices with BLAS.
    planes = np.ascontiguousarray(frame.transpose(2, 0, 1), float)
    wanted = old[0] @ planes @ old[1].T
    y, x = (np.arange(new) * side // new for side, new in zip(own, size))
    planes = np.ascontiguousarray(planes[:, y[:, None], x])
    up, wider = np.linalg.pinv(down), np.linalg.pinv(across)
    for _ in range(_ROUNDS):
        planes = (planes + up @ (wanted - down @ planes @ across.T) @ wider.T).clip(0, 255)
    # Rounded at random, so that the errors of neighbours cancel.
    planes = np.floor(planes + np.random.default_rng(0).random(planes.shape))
    if np.sqrt(np.mean((down @ planes @ across.T - wanted) ** 2)) > _MOST_CHANGE:
        raise InputError(f"{refusal} to {spell(size)} unchanged.", "Give a larger frame.")
    return planes.transpose(1, 2, 0).astype(np.uint8)
