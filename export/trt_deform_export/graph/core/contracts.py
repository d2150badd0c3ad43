"""Plugin nodes with their inputs by name, checked against docs/plugins.md."""

from __future__ import annotations

import math
from typing import Any, Iterator, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.errors import InputError
from trt_deform.operators import nodes

from .editor import Editor, unmarked
from .sizes import quotient

_LARGEST = (1 << 31) - 1
_RANGES = {
    "padding": (0, _LARGEST),
    "kernel": (1, 1024),
    "points": (1, 1 << 16),
    "block_size": (-2, 1024),
    **dict.fromkeys(("mask_mode", "reference_mode", "discrete"), (0, 2)),
    **dict.fromkeys(("mask_sigmoid", "relu", "remove_center", "packed", "softmax"), (0, 1)),
}


class Plugin:
    """A view of a plugin node. After changing `inputs` or `attrs`, call `store`."""

    def __init__(self, editor: Editor, node: gs.Node, label: str = "") -> None:
        self.editor, self.node = editor, node
        self.label = label or f"{node.op} node {node.name!r}"
        self.attrs = nodes.with_defaults(node.op, node.attrs)
        for name, default in nodes.DEFAULTS[node.op].items():
            self._check_attribute(name, default)
        roles = _roles(node.op, self.attrs)
        counts = {len(roles), len(roles) - (node.op == nodes.CONV)}
        if len(node.inputs) not in counts or not all(tensor.name for tensor in node.inputs):
            raise self._fault(f"its inputs must be {', '.join(roles)}; got {len(node.inputs)}")
        if len(node.outputs) != 1:
            raise self._fault(f"it must have one output, and has {len(node.outputs)}")
        self.inputs: dict[str, gs.Tensor] = dict(zip(roles, node.inputs))
        self._check_shapes()

    @property
    def output(self) -> gs.Tensor:
        return self.node.outputs[0]

    @property
    def scope(self) -> str:
        return unmarked(self.node.name)

    @property
    def dtype(self) -> Any:
        """The type of its data and output."""
        known = self.editor.facts[self.node.inputs[0]].dtype
        return np.dtype(np.float32) if known is None else known

    def store(self) -> None:
        """Write the inputs and attributes back, casting each input to a type that is allowed."""
        editor, attrs = self.editor, self.attrs
        fixed = {"shapes": np.int32, "bias": np.float32, "reference": np.float32}
        fixed.update(weight=self.dtype, x=self.dtype, value=self.dtype)
        if not attrs.get("reference_mode"):
            fixed["locations"] = np.float32
        roles = [role for role in _roles(self.node.op, attrs) if role in self.inputs]
        if "mask" in roles:
            types = {str(editor.facts[self.inputs[role]].dtype) for role in ("offset", "mask")}
            if len(types) > 1:
                fixed.update(offset=np.float32, mask=np.float32)
        with editor.naming(self.scope):
            self.inputs = {
                role: editor.cast(self.inputs[role], fixed[role])
                if role in fixed
                else self.inputs[role]
                for role in roles
            }
        self.node.inputs = list(self.inputs.values())
        attrs = {name: list(v) if isinstance(v, tuple) else v for name, v in attrs.items()}
        attrs.update(plugin_version=nodes.PLUGIN_VERSION, plugin_namespace=nodes.PLUGIN_NAMESPACE)
        self.node.attrs = dict(sorted(attrs.items()))

    def _fault(self, text: str) -> InputError:
        return InputError(f"The {self.label} is not valid: {text}.", "Export the model again.")

    def _check_attribute(self, name: str, default: Any) -> None:
        value = self.attrs[name]
        if isinstance(default, float):
            if not isinstance(value, float) or not math.isfinite(value):
                raise self._fault(f"{name} must be a finite float, got {value!r}")
            return
        low, high = _RANGES.get(name, (1, _LARGEST))
        numbers, wanted = [value], "an integer"
        if isinstance(default, tuple):
            wanted = f"{len(default) or 'one or more'} integers"
            fits = isinstance(value, (list, tuple)) and len(value) == (len(default) or len(value))
            numbers = list(value) if fits and value else [None]
        if not all(isinstance(number, int) and low <= number <= high for number in numbers):
            raise self._fault(f"{name} must be {wanted} from {low} to {high}, got {value!r}")

    def _expect(self, role: str, *expected: Any) -> list[Any]:
        """The input's sizes, None where dynamic. An expected size that is no integer is free."""
        shape = self.editor.facts[self.inputs[role]].shape if role in self.inputs else None
        if shape is None:
            return [None] * len(expected)
        sizes = [dim if isinstance(dim, int) else None for dim in shape]
        pairs = [(size, want) for size, want in zip(sizes, expected) if isinstance(want, int)]
        if len(sizes) != len(expected) or any(size not in (None, want) for size, want in pairs):
            wanted, got = (", ".join(str(d or "?") for d in dims) for dims in (expected, sizes))
            raise self._fault(f"{role} must be [{wanted}], got [{got}]")
        return sizes

    def _divides(self, name: str, *counts: int | None) -> None:
        if any(count and count % self.attrs[name] for count in counts):
            raise self._fault(f"{name} is {self.attrs[name]}, which does not divide the channels")

    def _output_size(self, size: list[Any], kernel: list[Any]) -> list[Any]:
        pads = list(self.attrs["padding"]) * 2
        geometry = zip(size, kernel, self.attrs["stride"], self.attrs["dilation"], pads, pads[2:])
        return [
            n and k and quotient(n + before + after - d * (k - 1) - 1 + s, s)
            for n, k, s, d, before, after in geometry
        ]

    def _check_shapes(self) -> None:
        a = self.attrs
        if self.node.op == nodes.CONV:
            batch, channels, *size = self._expect("x", "N", "C", "H", "W")
            self._divides("offset_groups", channels)
            self._divides("groups", channels)
            inner = channels and channels // a["groups"]
            outputs, kh, kw, _ = self._expect("weight", "Co", "kh", "kw", inner)
            self._divides("groups", outputs)
            self._expect("bias", outputs)
            count = kh and kw and a["offset_groups"] * kh * kw
            size = self._output_size(size, [kh, kw])
            self._expect("offset", batch, count and count * (2 + (a["mask_mode"] == 2)), *size)
            self._expect("mask", batch, count, *size)
        elif self.node.op == nodes.AGGREGATE:
            batch, *size, channels = self._expect("x", "N", "H", "W", "C")
            self._divides("groups", channels)
            count = a["groups"] * (math.prod(a["kernel"]) - a["remove_center"])
            if a["remove_center"] and (math.prod(a["kernel"]) % 2 == 0 or not count):
                raise self._fault("remove_center needs odd kernel sizes and more than one tap")
            size = self._output_size(size, a["kernel"])
            row = self._expect("offset", batch, *size, "R" if a["packed"] else 2 * count)[3]
            if a["packed"] and row is not None and row < 3 * count:
                raise self._fault(f"offset needs {3 * count} channels, got {row}")
            self._expect("mask", batch, *size, count)
        else:
            batch, _, heads, _ = self._expect("value", "N", "S", "M", "D")
            levels, count = len(a["points"]), sum(a["points"])
            self._expect("shapes", levels, 2)
            last = [3 * count] if a["packed"] else [count, 2]
            queries = self._expect("locations", batch, "Q", heads, *last)[1]
            self._expect("weights", batch, queries, heads, count)
            self._expect("reference", "N", queries, "L", 4 if a["reference_mode"] == 2 else "2R")


def plugins(editor: Editor, *ops: str) -> Iterator[Plugin]:
    """The graph's plugin nodes, or those of some types.

    Each is read when its turn comes, since editing one may change the inputs of the next.
    """
    for node in [node for node in editor.graph.nodes if node.domain == nodes.DOMAIN]:
        if node.op not in nodes.DEFAULTS:
            raise InputError(
                f"The node {node.name!r} is a {node.op}, which this release does not know.",
                "Use the release of trt-deform that wrote the file.",
            )
        if node.op in (ops or nodes.DEFAULTS):
            yield Plugin(editor, node)


def add_plugin(
    editor: Editor, op: str, inputs: Mapping[str, gs.Tensor], label: str = "", **attrs: Any
) -> Plugin:
    roles = _roles(op, nodes.with_defaults(op, attrs))
    tensors = [inputs[role] for role in roles if role in inputs]
    plugin = Plugin(editor, editor.op(op, *tensors, domain=nodes.DOMAIN, **attrs).inputs[0], label)
    plugin.store()
    return plugin


def _roles(op: str, attrs: Mapping[str, Any]) -> list[str]:
    if op == nodes.CONV:
        return ["x", "offset", *["mask"] * (attrs["mask_mode"] == 1), "weight", "bias"]
    if op == nodes.AGGREGATE:
        return ["x", "offset", *["mask"] * (not attrs["packed"])]
    optional = ["weights"] * (not attrs["packed"]) + ["reference"] * bool(attrs["reference_mode"])
    return ["value", "shapes", "locations", *optional]
