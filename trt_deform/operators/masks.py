"""From a detection's coefficients and its image's prototypes to a mask in the frame's pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from .frame import Placement

#: Logits are kept within this, so that resizing gives no NaN. NaN itself counts as the least.
MAX_LOGIT = 1e30


@dataclass(frozen=True)
class MaskSteps:
    """How a model's package makes a mask of its logits, which cover the network's whole input.

    The frame's part of them is resized to a grid, and that to the frame. The mask is what is
    above zero there.
    """

    #: Added to the product of the coefficients and the prototypes.
    bias: float = 0.0
    #: None is the logits' own cells, divided as little as will make the bars whole cells.
    grid: tuple[int, int] | None = None
    #: Whether a pixel takes one cell of the grid, as torch's "nearest" does, or else four.
    nearest: bool = False
    #: Whether a mask ends at its box.
    crop: bool = False
    #: Whether a detection whose mask is empty is left out.
    drop_empty: bool = False
    #: Whether the network has no boxes, so that the graph takes the masks' bounds on the grid.
    bounds: bool = False

    def masks(
        self, logits: np.ndarray, boxes: np.ndarray, size: tuple[int, ...], placement: Placement
    ) -> Iterator[np.ndarray]:
        """bool [H, W] for each of the products [n, h, w]. `size` is the network's input's."""
        logits = np.fmin(np.fmax(logits + self.bias, -MAX_LOGIT), MAX_LOGIT)
        down, across = self.weights(logits.shape[1:], size, placement)
        for own, (x1, y1, x2, y2) in zip(logits, boxes):
            mask = np.zeros((len(down), len(across)), bool)
            y, x = np.arange(len(down)), np.arange(len(across))
            if self.crop:
                y, x = y[(y >= y1) & (y < y2)], x[(x >= x1) & (x < x2)]
            mask[np.ix_(y, x)] = down[y] @ own @ across[x].T > 0
            yield mask

    def weights(
        self, cells: tuple[int, ...], size: tuple[int, ...], placement: Placement
    ) -> list[np.ndarray]:
        """[H, h] and [W, w]: the share of each cell in each of the frame's rows, and columns."""
        start, inner, frame = np.reshape(placement, (3, 2)).astype(int)
        strides = np.where(np.mod(size, cells), 1, np.floor_divide(size, cells))
        whole = cells if tuple(inner) == tuple(size) else None
        grid = self.grid or whole or inner // np.gcd.reduce([*strides, *start, *inner])
        result = []
        for axis, points in enumerate(grid):
            centres = start[axis] + (np.arange(points) + 0.5) * inner[axis] / points
            to_grid = _bilinear(centres * cells[axis] / size[axis], cells[axis])
            pixels = np.arange(frame[axis], dtype=np.float32)
            if self.nearest:  # in FP32, as torch rounds it
                chosen = pixels * (np.float32(points) / np.float32(frame[axis]))
                result.append(to_grid[np.minimum(chosen.astype(int), points - 1)])
            else:
                centres = (pixels.astype(float) + 0.5) * points / frame[axis]
                result.append(_bilinear(centres, points) @ to_grid)
        return result


def _bilinear(places: np.ndarray, cells: int) -> np.ndarray:
    """[places, cells]. Cell i reaches from i to i + 1, and the outer ones go on for ever."""
    distances = abs((places - 0.5).clip(0, cells - 1)[:, None] - np.arange(cells))
    return np.asarray((1 - distances).clip(0))
