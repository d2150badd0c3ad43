"""Plugin nodes with their inputs by name, checked against their operator's spec."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.operators import nodes, spec_of
from trt_deform.operators.attributes import AttributeValue
from trt_deform.operators.limits import LimitError, NodeError
from trt_deform.operators.spec import FP32, Operator

from .editor import Editor, unpinned
from .wiring import Variable

_REMEDY = "Export the model again."


class Plugin:
    """A view of a plugin node. After changing `inputs` or `attrs`, call `store`."""

    def __init__(self, editor: Editor, node: gs.Node, label: str = "") -> None:
        self.editor, self.node = editor, node
        self.label = label or f"{node.op} node {node.name!r}"
        try:
            operator = _checked(editor, node.op, node.attrs, node.inputs)
            if len(node.outputs) != (count := len(operator.outputs())):
                wanted = f"{count} outputs" if count > 1 else "one output"
                raise NodeError(f"it must have {wanted}, and has {len(node.outputs)}")
        except LimitError as error:
            raise error.about(self.label) from None
        except NodeError as error:
            raise error.about(self.label, _REMEDY) from None
        self.attrs: dict[str, Any] = {**node.attrs, **vars(operator)}
        self.inputs: dict[str, gs.Tensor] = operator.by_role(node.inputs)

    @property
    def operator(self) -> Operator:
        """Its spec, with `attrs` as they are now."""
        return spec_of(self.node.op).of(self.attrs)

    @property
    def output(self) -> gs.Tensor:
        return self.node.outputs[0]

    @property
    def scope(self) -> str:
        return unpinned(self.node.name)

    @property
    def dtype(self) -> np.dtype:
        """The type of its first input."""
        known = self.editor.inferred[self.node.inputs[0]].dtype
        return np.dtype(np.float32) if known is None else known

    def store(self) -> None:
        """Write the inputs and attributes back, casting each input to a type that is allowed."""
        editor, operator = self.editor, self.operator
        roles = [each.role for each in operator.inputs() if each.role in self.inputs]
        types = {role: str(editor.inferred[self.inputs[role]].dtype) for role in roles}
        types[roles[0]] = self.dtype.name
        fixed = {roles[0]: self.dtype.name, **operator.required_types(types)}
        with editor.naming(self.scope):
            self.inputs = {
                role: editor.cast(self.inputs[role], np.dtype(fixed[role]))
                if role in fixed
                else self.inputs[role]
                for role in roles
            }
        self.node.inputs = list(self.inputs.values())
        attrs = {name: list(v) if isinstance(v, tuple) else v for name, v in self.attrs.items()}
        attrs.update(plugin_version=nodes.PLUGIN_VERSION, plugin_namespace=nodes.PLUGIN_NAMESPACE)
        self.node.attrs = dict(sorted(attrs.items()))


def plugins(editor: Editor, *ops: str) -> Iterator[Plugin]:
    """The graph's plugin nodes, or those of some types.

    Each is read when its turn comes, since editing one may change the inputs of the next.
    """
    for node in [node for node in editor.graph.nodes if node.domain == nodes.DOMAIN]:
        if node.op not in nodes.SPECS:
            raise InputError(
                f"The node {node.name!r} is a {node.op}, which this release does not know.",
                "Use the release of trt-deform that wrote the file.",
            )
        if node.op in (ops or nodes.SPECS):
            yield Plugin(editor, node)


def fp32_ports(node: gs.Node) -> tuple[list[gs.Tensor], list[gs.Tensor]]:
    """A chain's inputs and outputs that are FP32 whatever its type. None for another node."""
    if (node.domain, node.op) != (nodes.DOMAIN, nodes.CHAIN):
        return [], []
    chain = spec_of(node.op).of(node.attrs)
    inputs = [tensor for tensor, spec in zip(node.inputs, chain.inputs()) if spec.types == FP32]
    return inputs, [tensor for tensor, spec in zip(node.outputs, chain.outputs()) if spec.dtype]


def add_plugin(
    editor: Editor,
    op: str,
    inputs: Mapping[str, gs.Tensor],
    label: str = "",
    **attrs: AttributeValue,
) -> Plugin:
    """ExportError gives the reason why a valid node is more than the plugin takes."""
    try:
        roles = [each.role for each in spec_of(op).of(attrs).inputs()]
        tensors = [inputs[role] for role in roles if role in inputs]
        outputs = _checked(editor, op, attrs, tensors).outputs()
    except LimitError as error:
        raise ExportError(f"it {error.verdict}: {error.reason}", error.remedy) from None
    except NodeError as error:
        raise error.about(label or f"{op} node", _REMEDY) from None
    first = editor.op(op, *tensors, domain=nodes.DOMAIN, **attrs)
    first.inputs[0].outputs.extend([Variable(editor.name(first.name)) for _ in outputs[1:]])
    plugin = Plugin(editor, first.inputs[0], label)
    plugin.store()
    return plugin


def add_operator(editor: Editor, operator: Operator, inputs: Sequence[gs.Tensor]) -> Plugin:
    return add_plugin(editor, operator.op, operator.by_role(inputs), **vars(operator))


def _checked(
    editor: Editor, op: str, attrs: Mapping[str, object], inputs: Sequence[gs.Tensor]
) -> Operator:
    operator = spec_of(op).of(attrs)
    for role, tensor in operator.by_role(inputs).items():
        if not tensor.name:
            raise NodeError(f"its inputs must be named, and {role} is not")
    operator.check([editor.inferred[tensor].shape for tensor in inputs])
    return operator
