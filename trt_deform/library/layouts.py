"""Arrays as the C ABI's formats keep them in memory."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from . import abi

#: The channels of a vector. Only HWC8 keeps all of a pixel's vectors together.
_VECTORS = {abi.HWC8: 8, abi.CHW32: 32, abi.CHW4: 4, abi.CHW2: 2}


def describe(op: abi.Op, arrays: Sequence[np.ndarray], planar: bool = False) -> list[abi.Tensor]:
    """The inputs' descriptions: in the formats that an engine prefers, or `planar` if allowed."""
    tensors = [abi.Tensor.of(array.shape, abi.TYPES[array.dtype]) for array in arrays]
    formats = [abi.LINEAR, *_VECTORS] if planar else [*_VECTORS, abi.LINEAR]
    for position, tensor in enumerate(tensors):
        for format in formats if tensor.rank == 4 else []:
            tensor.format = format
            if op.supports([*tensors, tensors[0]], len(arrays), position):
                break
    return tensors


def to_memory(array: np.ndarray, format: int, padding: float = 0) -> np.ndarray:
    if format == abi.LINEAR:
        return np.ascontiguousarray(array)
    batch, channels, *size = array.shape
    extra = [(0, 0), (0, -channels % _VECTORS[format]), (0, 0), (0, 0)]
    padded = np.pad(array, extra, constant_values=padding)
    width = padded.shape[1] if format == abi.HWC8 else _VECTORS[format]
    return np.ascontiguousarray(np.moveaxis(padded.reshape(batch, -1, width, *size), 2, 4))


def from_memory(stored: np.ndarray, format: int) -> np.ndarray:
    """The reverse of `to_memory`, but with the channels of the padding."""
    if format == abi.LINEAR:
        return stored
    return np.moveaxis(stored, 4, 2).reshape(len(stored), -1, *stored.shape[2:4])
