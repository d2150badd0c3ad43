"""The NumPy steps that the operators' references and self-tests share."""

from __future__ import annotations

from itertools import product

import numpy as np

#: The values of the attribute `relu`, besides 0 for no activation.
RELU, LEAKY_RELU, SILU = 1, 2, 3


def sample(maps: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Bilinear samples [N, Q, G, D] of maps [N, H, W, G, D] at y and x [N, Q, G]."""
    batch, height, width, groups, _ = maps.shape
    inside = (y > -1) & (y < height) & (x > -1) & (x < width)
    y, x = np.where(inside, y, 0), np.where(inside, x, 0)
    image, group = np.arange(batch)[:, None, None], np.arange(groups)
    total = np.zeros(y.shape + maps.shape[-1:])
    for row, column in product((np.floor(y), np.floor(y) + 1), (np.floor(x), np.floor(x) + 1)):
        valid = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (1 - abs(y - row)) * (1 - abs(x - column))
        corner = maps[image, (row * valid).astype(int), (column * valid).astype(int), group]
        total += np.where(valid[..., None], corner * weight[..., None], 0)
    return total


def activate(values: np.ndarray, relu: int, slope: float) -> np.ndarray:
    if relu == SILU:
        return values / (1 + np.exp(-values))
    if relu == LEAKY_RELU:
        return np.where(values < 0, slope * values, values)
    return np.maximum(values, 0) if relu else values


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over the union of each box of `first` with each of `second`."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    shared = (np.minimum(first[:, None, 2:], second[:, 2:]) - low).clip(0).prod(2)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return np.asarray(shared / np.maximum(own[:, None] + other - shared, 1e-30))


def pixel_grid(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of every pixel, each [Q, 1]."""
    return np.divmod(np.arange(height * width)[:, None], width)


def noise(dtype: str, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    """A normally distributed array of each shape, the same on every machine."""
    random = np.random.RandomState(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]
