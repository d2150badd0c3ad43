"""Each plugin node in float64 NumPy: the truth that kernels are held to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np

from .operators import spec_of
from .operators.attributes import AttributeValue

if TYPE_CHECKING:  # JetPack 5's NumPy 1.17 lacks it
    from numpy.typing import ArrayLike


def compute(op: str, inputs: Sequence[ArrayLike], attributes: Mapping[str, AttributeValue]) -> Any:
    """Compute a plugin node on the CPU. docs/plugins.md gives each op's inputs and attributes.

    Args:
        op: the node's type, such as "TrtDeformConv".
        inputs: its inputs, in the order and layouts of the ONNX file.
        attributes: its attributes. Those left out have their defaults.

    Returns:
        The node's output as an array of float64, or a tuple of them if it has several.

    Raises:
        InputError: for an unknown op, and for a node that the plugin would refuse.

    Example:
        >>> x, weight = np.ones((1, 2, 5, 5)), np.ones((4, 3, 3, 2))
        >>> offset = np.zeros((1, 18, 3, 3))
        >>> compute("TrtDeformConv", [x, offset, weight], {}).shape
        (1, 4, 3, 3)
    """
    operator = spec_of(op).of(attributes)
    arrays = [np.asarray(array, dtype=np.float64) for array in inputs]
    operator.check([array.shape for array in arrays])
    with np.errstate(invalid="ignore", over="ignore"):
        return operator.reference(operator.by_role(arrays))
