"""What is known of one tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass
class Fact:
    """Each field is None where it is not known."""

    dtype: Any = None
    shape: Any = None  # a tuple of Dim
    value: Any = None
    #: For a small integer tensor that is not constant: an object array of Dim or None.
    sizes: Any = None
    #: The one number that every element holds.
    fill: Any = None
    #: The value at batch size 1, if only axis 0 is dynamic and every item holds the same.
    item: Any = None

    @property
    def static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"
