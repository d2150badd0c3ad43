"""One call that computes an operator, or writes its plugin node under either ONNX exporter."""

from __future__ import annotations

from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Iterator, Mapping, Sequence, cast

import torch
from torch import Tensor

from trt_deform.operators import nodes, spec_of
from trt_deform.operators.attributes import AttributeValue
from trt_deform.operators.limits import NodeError
from trt_deform.operators.spec import Operator

from . import eager

if TYPE_CHECKING:
    from torch.onnx._internal.torchscript_exporter.jit_utils import GraphContext

#: How many operators this thread has run; it tells which layers turn into plugin nodes.
calls: ContextVar[int] = ContextVar("calls", default=0)


def node(op: str, inputs: Sequence[Tensor], attributes: Mapping[str, AttributeValue]) -> Tensor:
    """For an operator with one output."""
    return outputs(op, inputs, attributes)[0]


def outputs(
    op: str, inputs: Sequence[Tensor], attributes: Mapping[str, AttributeValue]
) -> Sequence[Tensor]:
    """Raises InputError for a node that the plugin would refuse, also outside an export."""
    with untraced():
        shapes = [tensor.shape for tensor in inputs]
    try:
        operator = spec_of(op).of(attributes)
        operator.check(shapes)
    except NodeError as error:
        raise error.about(f"{op} layer") from None
    calls.set(calls.get() + 1)
    if torch.onnx.is_in_onnx_export():
        fields: dict[str, AttributeValue] = {
            **attributes,
            "plugin_version": nodes.PLUGIN_VERSION,
            "plugin_namespace": nodes.PLUGIN_NAMESPACE,
        }
        if torch.jit.is_tracing():
            return _TracedNode.apply(_Call(operator, fields), *inputs)
        if torch.compiler.is_compiling():
            return torch.onnx.ops.symbolic_multi_out(
                f"{nodes.DOMAIN}::{op}",
                inputs,
                {**fields},
                dtypes=[getattr(torch, each.dtype, inputs[0].dtype) for each in operator.outputs()],
                shapes=cast("list[list[int]]", operator.output_shapes(shapes)),  # none is unknown
                version=nodes.DOMAIN_VERSION,
            )
    return eager.compute(operator, inputs)


def is_captured() -> bool:
    """Whether an exporter is recording this run. If not, the run gives the reference outputs."""
    return torch.jit.is_tracing() or torch.compiler.is_compiling()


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


@dataclass
class _Call:
    """What the tracer carries from running a node to writing it."""

    operator: Operator
    fields: Mapping[str, AttributeValue]
    channels: int = 0


class _TracedNode(torch.autograd.Function):
    @staticmethod
    def forward(_: object, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        with untraced():
            results = eager.compute(call.operator, inputs)
            call.channels = results[0].shape[call.operator.channel_axis]
        return results

    @staticmethod
    def symbolic(graph: GraphContext, call: _Call, *inputs: torch.Value) -> list[torch.Value]:
        operator, suffixes = call.operator, {str: "s", float: "f"}
        typed: dict[str, Any] = {
            f"{name}_{suffixes.get(type(value), 'i')}": value for name, value in call.fields.items()
        }
        specs = operator.outputs()
        made = graph.op(f"{nodes.DOMAIN}::{operator.op}", *inputs, outputs=len(specs), **typed)
        results = list(made) if len(specs) > 1 else [made]
        # Later symbolics need the rank and the channels. ONNX knows no shape for a custom node.
        types = cast("list[torch.TensorType]", [value.type() for value in inputs])
        shapes = operator.output_shapes([each.varyingSizes() for each in types])
        shapes[0][operator.channel_axis] = call.channels
        for result, spec, shape in zip(results, specs, shapes):
            like = types[0].with_dtype(getattr(torch, spec.dtype)) if spec.dtype else types[0]
            result.setType(like.with_sizes(shape))
        return results
