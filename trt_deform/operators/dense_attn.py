"""Ordinary attention, which TensorRT 8 would run as seven layers beside a plugin."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Mapping

import numpy as np

from .arithmetic import noise, softmax
from .attributes import AttributeValue, attribute
from .limits import MAX_ELEMENTS, MAX_SCALE, LimitError, within
from .shapes import InputShapes
from .spec import InputSpec, Operator, OutputSpec

_HEAD_STEP, _MAX_HEAD = 8, 64


@dataclass(frozen=True)
class DenseAttn(Operator):
    op = "TrtDeformDenseAttn"
    is_deformable = False

    #: The factor of each product of a query and a key.
    scale: float = attribute(1.0, -MAX_SCALE, MAX_SCALE)

    def inputs(self) -> list[InputSpec]:
        return [InputSpec("query"), *(InputSpec(role, like="query") for role in ("key", "value"))]

    def outputs(self) -> list[OutputSpec]:
        return [OutputSpec([("query", axis) for axis in range(4)])]

    def check_shapes(self, shapes: InputShapes) -> None:
        batch, _, heads, size = shapes.expect("query", "N", "Q", "M", "D")
        keys = shapes.expect("key", batch, "S", heads, size)[1]
        shapes.expect("value", batch, keys, heads, size)
        within("the number of keys", keys, MAX_ELEMENTS)
        within("the size of a head", size, _MAX_HEAD)
        if size and size % _HEAD_STEP:
            raise LimitError(f"a head's {size} channels must be a multiple of {_HEAD_STEP}")

    def reference(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        scores = np.einsum("nqmd,nsmd->nqms", arrays["query"], arrays["key"])
        return np.einsum("nqms,nsmd->nqmd", softmax(self.scale * scores), arrays["value"])

    @classmethod
    def self_test(cls, dtype: str) -> tuple[dict[str, AttributeValue], list[np.ndarray]]:
        return {"scale": 0.25}, noise(dtype, (2, 37, 3, 32), *[(2, 50, 3, 32)] * 2)
