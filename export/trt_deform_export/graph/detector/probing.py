"""Inferring a framework's preprocessing by calling it on synthetic frames, not from its options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from trt_deform.formats.detector import Description

from . import reference
from .source import Fields, Size, Source

#: From an RGB frame to the network's input, [3, height, width].
Prepare = Callable[[np.ndarray], np.ndarray]
#: In grey levels. Pillow rounds to bytes after each axis, and OpenCV has weights of 11 bits.
ROUNDING = 2.0
#: Powers of two, so that no framework's floating point is a pixel off.
_SHORT, _LONG = 32, 512


@dataclass(frozen=True)
class _Placed:
    """Where a frame ended up in the network's input."""

    canvas: Size
    start: Size
    inner: Size
    #: Each channel's value beside the frame, if there is a bar.
    bar: np.ndarray | None


def probe(prepare: Prepare, source: Source) -> None:
    """Give `source` the settings with which a detector's preprocessing equals `prepare`.

    It gets no size if `prepare` leaves frames at their own, and no resizing if ours has no match.
    """
    fields = source.fields
    fields.update(_normalisation(prepare))
    wide, tall = _place(prepare, (_SHORT, _LONG)), _place(prepare, (_LONG, _SHORT))
    centred = "letterbox" if wide.start[0] else "letterbox-corner"
    if (wide.inner, tall.inner) == ((_SHORT, _LONG), (_LONG, _SHORT)) and (
        _place(prepare, (_SHORT, _SHORT)).inner == (_SHORT, _SHORT)
    ):
        fields.update(resize=centred, **_fill(wide, fields))
        return
    fit = tall.inner[0], wide.inner[1]
    if wide.canvas != tall.canvas and fit[0] == fit[1]:
        fit = _place(prepare, (_LONG, _LONG)).inner[0], fit[1]
        source.turns = fit[0] < fit[1]
    full = _place(prepare, fit)
    fields.update(size=full.canvas, fit=None if full.canvas == fit else fit, **_fill(wide, fields))
    fields["resize"] = "stretch" if wide.inner == tall.inner else centred
    if fields["resize"] != "stretch":
        fields["rounding"] = _rounding(prepare, fit)
    if full.inner != fit or not _find_antialiasing(prepare, fields, fit):
        for name in ("resize", "fit", "rounding", "antialias"):
            fields.pop(name, None)
        source.objection = (
            f"{source.name} does not resize these images by a bilinear stretch or letterbox, which "
            "are all that a whole detector has."
        )


def grey_levels(ours: np.ndarray, theirs: np.ndarray, config: Description) -> np.ndarray:
    """The differences between two inputs [3, height, width], where both have pixels."""
    height, width = np.minimum(ours.shape[1:], theirs.shape[1:])
    difference = ours[:, :height, :width] - theirs[:, :height, :width]
    return np.asarray(abs(difference) * np.reshape(config.std, (3, 1, 1)) / config.scale)


def _plain(size: Size, colour: object) -> np.ndarray:
    return np.full((*size, 3), colour, np.uint8)


def _place(prepare: Prepare, size: Size) -> _Placed:
    black, white = (prepare(_plain(size, value)) for value in (0, 255))
    inside = (black != white).any(0)
    rows, columns = (np.flatnonzero(inside.any(axis)) for axis in (1, 0))
    bar = None if inside.all() else white[:, ~inside][:, 0]
    return _Placed(inside.shape, (rows[0], columns[0]), (len(rows), len(columns)), bar)


def _normalisation(prepare: Prepare) -> Fields:
    black, white, red = (prepare(_plain((_SHORT, _SHORT), c)) for c in (0, 255, (255, 0, 0)))
    inside = (black != white).any(0)
    black, white, red = (np.median(x[:, inside].astype(float), 1) for x in (black, white, red))
    std = 1 / (white - black)
    return {
        "scale": 1 / 255,
        # Six digits leave out the rounding of FP32.
        "mean": [float(f"{value:.6g}") + 0 for value in -black * std],
        "std": [float(f"{value:.6g}") for value in std],
        "network_order": "rgb" if red[0] != black[0] else "bgr",
    }


def _fill(placed: _Placed, fields: Fields) -> Fields:
    if placed.bar is None or not placed.bar.any():
        return {}
    pixel = 255 * (placed.bar * fields["std"] + fields["mean"])
    return {"fill": float(np.clip(pixel.mean(), 0, 255).round(2))}


def _rounding(prepare: Prepare, fit: Size) -> tuple[str, ...]:
    """For each axis, from a frame whose side there comes to an odd number and a half."""
    found = []
    for axis in (0, 1):
        size, odd = [2 * side for side in fit], (fit[axis] - 2) | 1
        size[axis] = 2 * odd + 1
        found.append("nearest" if _place(prepare, (size[0], size[1])).inner[axis] > odd else "down")
    return tuple(found)


def _find_antialiasing(prepare: Prepare, fields: Fields, fit: Size) -> bool:
    """Set it from a frame of noise that is halved. False if neither choice gives the same."""
    frame = np.random.default_rng(0).integers(256, size=(2 * fit[0], 2 * fit[1], 3), dtype=np.uint8)
    theirs = prepare(frame)
    for antialias in (True, False):
        fields["antialias"] = antialias
        config = Description(**{**fields, "head": "detr", "classes": ("",)})
        if grey_levels(reference.preprocess(frame, config)[0], theirs, config).max() <= ROUNDING:
            return True
    return False
