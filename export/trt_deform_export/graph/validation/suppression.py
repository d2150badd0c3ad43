"""Whether an NMS keeps, on one example, a box that TensorRT would not consider."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import onnx

from trt_deform.errors import ExportError
from trt_deform_export.graph.compat.boxes import FEWER_CANDIDATES, MAX_CANDIDATES

from . import choices


class Suppressions:
    """For numbers of boxes that only a run shows. A fixed number is refused by the target."""

    def __init__(self, model: onnx.ModelProto) -> None:
        constants = {tensor.name for tensor in model.graph.initializer}
        found = choices.find(model, frozenset(["NonMaxSuppression"])).values()
        self._nodes = [node for node in found if node.input[1] not in constants]
        #: The tensors that `check` reads.
        self.needs = [name for node in self._nodes for name in (node.input[1], node.output[0])]

    def check(self, tensors: Mapping[str, np.ndarray]) -> None:
        for node in self._nodes:
            scores, kept = tensors[node.input[1]], tensors[node.output[0]]
            for image, own in enumerate(scores):
                worst = scores[tuple(kept[kept[:, 0] == image].T)].min(initial=np.inf)
                if (own > worst).sum() >= MAX_CANDIDATES:
                    raise ExportError(
                        f"The NMS {node.name!r} keeps boxes beyond the best {MAX_CANDIDATES}, "
                        "which are all that TensorRT considers: it must be given fewer.",
                        FEWER_CANDIDATES,
                    )
