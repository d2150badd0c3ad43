"""An input that is put together from several arrays, each copied once, straight to its place."""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple, Sequence, final

import numpy as np

from trt_deform.formats.shapes import Shape

from .tensors import GpuArray


class Piece(NamedTuple):
    """An array, and the byte at which it starts in the input."""

    offset: int
    source: np.ndarray | GpuArray
    #: The bytes from one row of a host array to the next, once it is in place; 0 leaves no gap.
    pitch: int = 0

    def write(self, memory: np.ndarray, dtype: np.dtype) -> int:
        """Put a host array among the input's bytes, as `dtype`. Returns how many it spans."""
        source = np.asarray(self.source)
        steps = [dtype.itemsize]
        for size in source.shape[:0:-1]:
            steps.insert(0, steps[0] * size)
        row, steps[0] = steps[0], self.pitch or steps[0]
        place = np.ndarray(source.shape, dtype, memory.data, self.offset, steps)
        np.copyto(place, source, casting="unsafe")
        return steps[0] * (len(source) - 1) + row


@final
class Gathered(NamedTuple):
    """The input has `shape`, and its pieces become `dtype`. The rest of it holds anything."""

    shape: Shape
    dtype: np.dtype
    pieces: Sequence[Piece]

    def simplified(self, itemsize: int) -> Gathered | GpuArray:
        """One GPU array that is all of the input needs no copy."""
        source = self.pieces[0].source
        if type(source) is GpuArray and source.size == math.prod(self.shape) * itemsize:
            return source._replace(shape=self.shape)
        return self

    def on_host(self, dtype: np.dtype) -> np.ndarray:
        """The whole input, from host arrays alone."""
        whole = np.zeros(self.shape, dtype)
        for piece in self.pieces:
            piece.write(whole.reshape(-1).view(np.uint8), self.dtype)
        return whole


def gpu_arrays(given: Iterable[np.ndarray | GpuArray | Gathered]) -> list[GpuArray]:
    """Those that are on the GPU, pieces too."""
    found = []
    for array in given:
        if type(array) is GpuArray:
            found.append(array)
        elif type(array) is Gathered:
            found += [piece.source for piece in array.pieces if type(piece.source) is GpuArray]
    return found
