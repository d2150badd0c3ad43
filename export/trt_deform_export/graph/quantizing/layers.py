"""Which of a network's layers may run in INT8, and why the others do not."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.detection.pairing import some
from trt_deform.errors import InputError
from trt_deform.operators import nodes
from trt_deform.operators.deform_attn import DeformAttn
from trt_deform_export.graph.core import kinds
from trt_deform_export.graph.core.contracts import plugins
from trt_deform_export.graph.core.editor import Editor, is_marked, producer, unmarked, walk
from trt_deform_export.graph.core.sizes import is_unknown

#: With fewer output channels a layer fills no tile of a tensor core, and is mostly a head.
_LEAST_CHANNELS = 8
_NARROW = f"has fewer than {_LEAST_CHANNELS} outputs"
#: The reasons for keeping a layer out that the user can lift, and how.
REMEDIES = {
    "excluded": "Exclude fewer.",
    "linear": "Add --linear.",
    **dict.fromkeys(("in a decoder", _NARROW), "Name layers with --include."),
}


@dataclass(frozen=True)
class Choice:
    """The user's wishes. Patterns are as `matches` reads them."""

    exclude: Sequence[str] = ()
    include: Sequence[str] = ()
    linear: bool = False


def is_layer(node: gs.Node) -> bool:
    standard = node.op in kinds.WEIGHTED and not node.domain
    return standard and isinstance(node.inputs[1], gs.Constant)


def channel_axis(layer: gs.Node) -> int:
    """The axis of the layer's weights that has its output channels."""
    return int(not (layer.op == "Conv" or layer.attrs.get("transB")))


def matches(layer: gs.Node, pattern: str) -> bool:
    """Whether `pattern` is the layer's name, or whole parts of that or of its weights' name.

    `/` and `.` both divide parts, so that PyTorch's names serve too; `*` and `?` are wildcards.
    """
    wanted = f"*.{pattern.replace('/', '.').strip('. ')}.*"
    names = layer.name, layer.inputs[1].name
    return pattern in names or any(fnmatchcase(f".{n.replace('/', '.')}.", wanted) for n in names)


def choose(e: Editor, choice: Choice) -> tuple[list[str], dict[str, str]]:
    """The names of the layers to quantize, in order, and the reason for each other layer."""
    layers = list(filter(is_layer, e.graph.nodes))
    for pattern in [*choice.exclude, *choice.include]:
        if not any(matches(layer, pattern) for layer in layers):
            raise InputError(
                f"No convolution or linear layer has a name like {pattern!r}.",
                f"Give whole parts of names such as {some(layer.name for layer in layers)}.",
            )
    offsets, decoder = _make_offsets(e), _in_decoder(e)

    def reason(layer: gs.Node) -> str:
        weights = layer.inputs[1].values
        grouped = layer.op == "ConvTranspose" and layer.attrs.get("group", 1) > 1
        if any(matches(layer, pattern) for pattern in choice.exclude):
            return "excluded"
        if id(layer) in offsets:
            return "makes offsets or coordinates"
        if is_marked(layer):
            return "needs FP32"
        if grouped or weights.ndim != (4 if layer.op.startswith("Conv") else 2):
            return "has no INT8 form"
        if weights.dtype != np.float32 or not weights.size or not np.isfinite(weights).all():
            return "has no INT8 form"
        if any(matches(layer, pattern) for pattern in choice.include):
            return ""
        if id(layer) in decoder:
            return "in a decoder"
        if weights.ndim == 2 and not choice.linear:
            return "linear"
        return _NARROW if weights.shape[channel_axis(layer)] < _LEAST_CHANNELS else ""

    reasons = {unmarked(n.name): "deformable" for n in e.graph.nodes if n.domain == nodes.DOMAIN}
    reasons.update((layer.name, reason(layer)) for layer in layers)
    return [n for n, why in reasons.items() if not why], {n: w for n, w in reasons.items() if w}


def last(e: Editor, layers: Sequence[gs.Node]) -> list[gs.Node]:
    """Those of `layers` that no other of them follows."""
    starts = [node for layer in layers for node in _before(e, layer)]
    followed = set(map(id, walk(starts, partial(_before, e))))
    return [layer for layer in layers if id(layer) not in followed]


def _before(e: Editor, node: gs.Node) -> list[gs.Node]:
    """The nodes whose floats it reads."""
    return [made for t in node.inputs if e.facts[t].is_float and (made := producer(t))]


def _make_offsets(e: Editor) -> set[int]:
    """The ids of the last layers before a plugin's or a sampler's inputs other than its data."""
    samplers = [plugin.node for plugin in plugins(e)] + e.find("GridSample", "RoiAlign")
    starts = [made for node in samplers for t in node.inputs[1:] if (made := producer(t))]

    def step(node: gs.Node) -> list[gs.Node]:
        # The box that an index picks is a coordinate, and the score behind the index is not.
        ends = is_layer(node) or node.domain or not e.facts[node.outputs[0]].is_float
        return [] if ends else _before(e, node)

    return set(map(id, walk(starts, step)))


def _in_decoder(e: Editor) -> set[int]:
    """The ids of the nodes after a top-k, or after attention with other queries than pixels."""
    starts = e.find("TopK")
    for plugin in plugins(e, DeformAttn.op):
        queries, pixels = (e.facts[t].dims[1:2] for t in (plugin.output, plugin.node.inputs[0]))
        # A decoder's count is fixed or an input's. One that cannot be told comes from the image.
        if queries != pixels and not any(map(is_unknown, queries)):
            starts.append(plugin.node)

    def step(node: gs.Node) -> list[gs.Node]:
        return [n for t in node.outputs for n in t.outputs if n.op not in kinds.MEASURES]

    return set(map(id, walk(starts, step)))
