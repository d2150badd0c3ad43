"""What is known of one tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .symbolic import Dim

#: No shape, or table of level sizes, has more elements than this.
MAX_SIZES = 64


def is_small_integers(array: np.ndarray) -> bool:
    """Of an example input, shape inference follows only such values."""
    return array.dtype.kind in "iu" and array.size <= MAX_SIZES


@dataclass
class TensorInfo:
    """Each field is None where it is not known."""

    dtype: np.dtype | None = None
    shape: tuple[Dim, ...] | None = None
    value: np.ndarray | None = None
    #: For a small integer tensor that is not constant: an object array of Dim or None.
    sizes: np.ndarray | None = None
    #: The one number that every element holds.
    fill: np.generic | None = None
    #: The value at batch size 1, if only axis 0 is dynamic and every item holds the same.
    item: np.ndarray | None = None

    @property
    def static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The shape; empty if it is not known."""
        return self.shape or ()

    @property
    def numbers(self) -> tuple[int, ...]:
        """The sizes that are static: for a static tensor, its shape."""
        return tuple(dim for dim in self.dims if isinstance(dim, int))

    @property
    def count(self) -> int:
        """The elements of a static tensor, or of one item where only the batch is dynamic."""
        return math.prod(self.numbers)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"
