"""mmdet's box coders for a batch. Under an export, their own code imports a module that is gone.

`limits` are the image's width, height, width and height, or one such row [N, 1, 4] for each image.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_MAX_DELTA = abs(math.log(16 / 1000))  # mmdet's wh_ratio_clip
_NO_LIMIT = -100.0  # whose exponential is zero


def decoded(coder: Any, priors: Tensor, predictions: Tensor, limits: Tensor) -> Tensor:
    """The corners of the boxes."""
    boxes = DECODERS[type(coder).__name__](coder, priors, predictions)
    return clipped(boxes, limits) if coder.clip_border else boxes


def clipped(boxes: Tensor, limits: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), limits)


def centres(boxes: Tensor) -> Tensor:
    return 0.5 * (boxes[..., :2] + boxes[..., 2:])


def around(points: Tensor, distances: Tensor) -> Tensor:
    """The boxes whose left, top, right and bottom sides are so far from the points."""
    return torch.cat([points, points], -1) + distances * torch.tensor([-1.0, -1, 1, 1])


def _of_deltas(coder: Any, boxes: Tensor, deltas: Tensor) -> Tensor:
    deltas = deltas * torch.tensor(coder.stds) + torch.tensor(coder.means)
    size = boxes[..., 2:] - boxes[..., :2]
    centre, shift, least = centres(boxes), size * deltas[..., :2], -_MAX_DELTA
    if coder.add_ctr_clamp:
        shift, least = shift.clamp(-coder.ctr_clamp, coder.ctr_clamp), _NO_LIMIT
    centre = centre + shift
    half = 0.5 * size * deltas[..., 2:].clamp(least, _MAX_DELTA).exp()
    return torch.cat([centre - half, centre + half], -1)


def _of_sides(coder: Any, anchors: Tensor, sides: Tensor) -> Tensor:
    """From the distances to the top, bottom, left and right, in units of the anchors' sides."""
    size = anchors[..., 2:] - anchors[..., :2]
    distances = (sides * torch.tensor(coder.normalizer))[..., [2, 0, 3, 1]]
    return around(centres(anchors), distances * torch.cat([size, size], -1))


DECODERS = {
    "DeltaXYWHBBoxCoder": _of_deltas,
    "DistancePointBBoxCoder": lambda _, points, distances: around(points, distances),
    "TBLRBBoxCoder": _of_sides,
}
