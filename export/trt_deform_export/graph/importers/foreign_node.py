"""Reading another project's custom node, with checks."""

from __future__ import annotations

from typing import Callable, Sequence

import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.formats.float_types import names
from trt_deform.operators.attributes import AttributeValue
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.ir.plugin_nodes import add_plugin
from trt_deform_export.graph.ir.storage import DAMAGED_REMEDY

#: These name the plugin, tune its kernel, or repeat what the inputs' shapes say.
_WITHOUT_EFFECT = names(
    """bias im2col_step in_channels kernel_shape kernel_size name namespace out_channels
    plugin_namespace plugin_version step version"""
)


def describe(node: gs.Node) -> str:
    return f"{'::'.join(filter(None, (node.domain, node.op)))} node {node.name!r}"


class ForeignNode:
    """A foreign node, whose attributes and inputs are checked as they are read."""

    def __init__(self, editor: Editor, node: gs.Node) -> None:
        self.editor, self.node = editor, node
        self._read: set[str] = set()

    def check_all_read(self) -> None:
        """Another project's node of the same name may have other options, or spellings."""
        if others := sorted(self.node.attrs.keys() - self._read - _WITHOUT_EFFECT):
            raise ExportError(f"it is not known what its attribute {others[0]!r} does")

    def fault(self, text: str) -> InputError:
        return InputError(f"The {describe(self.node)} is not valid: {text}.", DAMAGED_REMEDY)

    def inputs(self, required: str, optional: str = "") -> dict[str, gs.Tensor]:
        """By role. Some exporters write a missing input as an empty tensor."""
        roles, needed = f"{required} {optional}".split(), required.split()
        found = {
            role: tensor
            for role, tensor in zip(roles, self.node.inputs)
            if tensor.name and (role in needed or self.editor.inferred[tensor].shape != (0,))
        }
        if len(self.node.inputs) > len(roles) or not set(needed) <= set(found):
            raise self.fault(f"its inputs must be {', '.join(roles)}; got {len(self.node.inputs)}")
        if len(self.node.outputs) != 1:
            raise self.fault(f"it must have one output, and has {len(self.node.outputs)}")
        return found

    def number(self, name: str, default: float | None = None) -> float:
        self._read.add(name)
        value = self.node.attrs.get(name, default)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, (int, float)):
            raise self.fault(f"{name} must be a number, got {value!r}")
        return value

    def spelling(self, *spellings: str) -> str:
        """The first of these attributes that it has; with none, the first."""
        return next((name for name in spellings if name in self.node.attrs), spellings[0])

    def choice(self, name: str, options: Sequence[str]) -> str:
        """An attribute that counts through `options`."""
        index = self.number(name, 0)
        if index not in range(len(options)):
            raise self.fault(f"{name} must be from 0 to {len(options) - 1}, got {index}")
        return options[int(index)]

    def pair(self, name: str, default: int) -> list[int]:
        self._read.add(name)
        value = self.node.attrs.get(name, default)
        value = value if isinstance(value, list) else [value]
        return value * 2 if len(value) == 1 else value

    def check_ranks(self, inputs: dict[str, gs.Tensor], **ranks: int) -> None:
        for role, rank in ranks.items():
            shape = self.editor.inferred[inputs[role]].shape
            if shape is not None and len(shape) != rank:
                raise self.fault(f"{role} must have {rank} axes, got {len(shape)}")

    def static(self, what: str, *places: tuple[gs.Tensor, int]) -> int:
        """The first of these sizes that is static."""
        for tensor, axis in places:
            shape = self.editor.inferred[tensor].shape
            if shape and isinstance(size := shape[axis], int):
                if size < 1:
                    raise self.fault(f"the number of {what} is {size}")
                if size > 1 << 16:  # not even worth listing for the spec to refuse
                    raise ExportError(f"it is beyond the plugin's limits: {size} {what}")
                return size
        raise ExportError(f"its number of {what} is not static")

    def add(self, op: str, inputs: dict[str, gs.Tensor], **attrs: AttributeValue) -> gs.Tensor:
        return add_plugin(self.editor, op, inputs, describe(self.node), **attrs).output


#: Gives the tensor that replaces the node's output. ExportError says why a valid node has to stay.
Converter = Callable[[ForeignNode], gs.Tensor]
