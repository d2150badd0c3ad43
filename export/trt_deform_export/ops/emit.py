"""One call that computes an operator, or writes its plugin node under either ONNX exporter."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor

from trt_deform.operators import nodes

from . import eager

#: How many operators this thread has run; it tells which layers turn into plugin nodes.
calls: ContextVar[int] = ContextVar("calls", default=0)


def node(op: str, inputs: Sequence[Tensor], attributes: dict[str, Any]) -> Tensor:
    calls.set(calls.get() + 1)
    if torch.onnx.is_in_onnx_export():
        fields = {
            **attributes,
            "plugin_version": nodes.PLUGIN_VERSION,
            "plugin_namespace": nodes.PLUGIN_NAMESPACE,
        }
        if torch.jit.is_tracing():
            return _TracedNode.apply(op, fields, *inputs)
        if torch.compiler.is_compiling():
            return torch.onnx.ops.symbolic(
                f"{nodes.DOMAIN}::{op}",
                inputs,
                fields,
                dtype=inputs[0].dtype,
                shape=_output_shape(op, [tensor.shape for tensor in inputs]),
                version=nodes.DOMAIN_VERSION,
            )
    return eager.compute(op, inputs, attributes)


@contextmanager
def untraced() -> Iterator[None]:
    """Hide a block from the tracer, so that sizes are integers in it and results are constants."""
    state = torch._C._get_tracing_state()
    set_state = torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def _output_shape(op: str, shapes: Sequence[Sequence[Any]]) -> list[Any]:
    """Sizes may be integers, symbols or None."""
    data, second = shapes[:2]
    if op == nodes.CONV:
        weight = shapes[-2] if len(shapes[-1]) == 1 else shapes[-1]
        return [data[0], weight[0], second[2], second[3]]
    if op == nodes.AGGREGATE:
        return [data[0], second[1], second[2], data[3]]
    return [
        data[0],
        shapes[2][1],
        None if data[2] is None or data[3] is None else data[2] * data[3],
    ]


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, op: str, fields: dict[str, Any], *inputs: Tensor) -> Tensor:
        with untraced():
            output = eager.compute(op, inputs, fields)
            fields[_CHANNELS] = output.shape[1 if op == nodes.CONV else -1]
        return output

    @staticmethod
    def symbolic(graph: Any, op: str, fields: dict[str, Any], *inputs: Any) -> Any:
        suffixes = {str: "s", float: "f"}
        typed = {
            f"{name}_{suffixes.get(type(value), 'i')}": value
            for name, value in fields.items()
            if name != _CHANNELS
        }
        output = graph.op(f"{nodes.DOMAIN}::{op}", *inputs, **typed)
        # Later symbolics need the rank and the channels. ONNX knows no shape for a custom node.
        shapes = [value.type().varyingSizes() or [None] * 4 for value in inputs]
        shape = _output_shape(op, shapes)
        shape[1 if op == nodes.CONV else -1] = fields[_CHANNELS]
        output.setType(inputs[0].type().with_sizes(shape))
        return output


_CHANNELS = "output channels"
