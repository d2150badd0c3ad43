"""Each plugin node in float64 NumPy: the truth that kernels are held to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Mapping, Sequence

import numpy as np

from .operators import spec_of
from .operators.attributes import AttributeValue

if TYPE_CHECKING:  # JetPack 5's NumPy 1.17 lacks it
    from numpy.typing import ArrayLike


def compute(
    op: str, inputs: Sequence[ArrayLike], attributes: Mapping[str, AttributeValue]
) -> np.ndarray:
    """The output of the plugin node `op`, given its inputs and attributes as in the ONNX file.

    Raises InputError for an unknown op, and for a node that the plugin would refuse.
    """
    operator = spec_of(op).of(attributes)
    arrays = [np.asarray(array, dtype=np.float64) for array in inputs]
    operator.check([array.shape for array in arrays])
    with np.errstate(invalid="ignore", over="ignore"):
        return operator.reference(operator.by_role(arrays))
