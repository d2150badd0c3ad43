"""Finding the plain linear layer behind a tensor, and merging several of one input."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform_export.graph.ir.editor import Editor, is_pinned, made_by


def linear_layer(e: Editor, tensor: gs.Tensor) -> gs.Node | None:
    """The plain linear layer that makes it, but for its shape, and makes nothing else."""
    while (view := made_by(tensor, "Reshape")) and e.only_reader(tensor):
        tensor = view.inputs[0]
    layer = made_by(tensor, "Gemm", "MatMul")
    if not layer or not e.only_reader(tensor) or is_pinned(layer) or layer.attrs.get("transA"):
        return None
    _, weight, *bias = layer.inputs
    usual = all(layer.attrs.get(name, 1) == 1 for name in ("alpha", "beta"))
    if not usual or not all(isinstance(each, gs.Constant) for each in (weight, *bias)):
        return None
    columns = e.inferred[tensor].dims[-1:]
    return (
        layer if len(weight.shape) == 2 and all(tuple(b.shape) == columns for b in bias) else None
    )


def matrix(layer: gs.Node) -> np.ndarray:
    """A linear layer's weights, with a column for each output."""
    return layer.inputs[1].values.T if layer.attrs.get("transB") else layer.inputs[1].values


def side_by_side(
    e: Editor, layers: Sequence[gs.Node], order: np.ndarray | slice = slice(None)
) -> gs.Tensor:
    """One product with all their columns. They have one op, and each has a bias or none has."""
    x, weight, *bias = layers[0].inputs
    weights = e.constant(np.hstack(list(map(matrix, layers)))[:, order], weight.name)
    biases = [np.hstack([layer.inputs[2].values for layer in layers])[order]] if bias else []
    return e.op(layers[0].op, x, weights, *biases)


def with_its_rows(layer: gs.Node) -> list[gs.Tensor]:
    """The tensors that have the sizes of its leading axes."""
    flattening = made_by(layer.inputs[0], "Reshape")
    return [layer.inputs[0], *(flattening.inputs[:1] if flattening else [])]
