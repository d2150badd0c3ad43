"""Which of a network's layers may run in INT8, and why the others do not."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.detection.pairing import some
from trt_deform.errors import InputError
from trt_deform.formats.float_types import WEIGHTED, names
from trt_deform.operators import nodes
from trt_deform.operators.deform_attn import DeformAttn
from trt_deform.operators.int8 import MAX_POINTS, VECTOR
from trt_deform_export.graph.analysis.shape_inference.symbolic import is_unknown
from trt_deform_export.graph.analysis.traversal import (
    consumers,
    downstream,
    float_producers,
    upstream,
)
from trt_deform_export.graph.fusion.epilogues import folded_affine
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import (
    Editor,
    is_pinned,
    made_by,
    operands,
    producer,
    unpinned,
    walk,
)
from trt_deform_export.graph.ir.plugin_nodes import Plugin, plugins
from trt_deform_export.graph.passes.constant_folding import fold
from trt_deform_export.graph.passes.fast_forms import join_groups
from trt_deform_export.graph.passes.lowering import lower_plugins

#: INT8 pads a map to this many channels. On a large one, that costs more than it gains.
_PLANE, _LARGE_MAP = 32, 256 * 256
_THIN = "has few channels on a large map"
#: The reasons for keeping a layer out that the user can lift, and how.
REMEDIES = {
    "excluded": "Exclude fewer.",
    **dict.fromkeys(("linear", "attention"), "Add --linear."),
    **dict.fromkeys(("in a decoder", _THIN), "Name layers with --include."),
}
#: The INT8 plugin's convolution writes this many channels at a time.
_OUTPUTS = 8
#: A box has this many numbers.
_COORDINATES = 4
_BOX_ARITHMETIC = (
    op_families.LAYOUT | op_families.ARITHMETIC | names("Cast Exp Neg Pow Sigmoid Tanh")
)


def is_layer(node: gs.Node) -> bool:
    weighted = node.op == nodes.CONV or (node.op in WEIGHTED and not node.domain)
    return node.op == nodes.ATTN or (weighted and isinstance(weights_of(node), gs.Constant))


def weights_of(layer: gs.Node) -> gs.Tensor:
    return _inputs(layer)["weight"] if layer.op == nodes.CONV else layer.inputs[1]


def matches(layer: gs.Node, pattern: str) -> bool:
    """Whether `pattern` is the layer's name, or whole parts of that or of its weights' name.

    `/` and `.` both divide parts, so that PyTorch's names serve too; `*` and `?` are wildcards.
    """
    wanted = f"*.{pattern.replace('/', '.').strip('. ')}.*"
    names = layer.name, weights_of(layer).name
    return pattern in names or any(fnmatchcase(f".{n.replace('/', '.')}.", wanted) for n in names)


def lower_upsampling(e: Editor) -> None:
    """That plugin has no INT8 form, and a transposed convolution of one group has."""
    if e.find(nodes.UPSAMPLE):
        lower_plugins(e, nodes.UPSAMPLE)
        fold(e)
        for node in e.find("ConvTranspose"):
            join_groups(e, node)


def fold_upsampling_norms(e: Editor) -> None:
    """Exporters fold BatchNorm into a convolution, but not into a transposed one."""
    for node in e.find("ConvTranspose"):
        constants = [tensor.values for tensor in node.inputs[1:] if isinstance(tensor, gs.Constant)]
        if len(constants) != len(node.inputs) - 1 or not _has_int8_form(e, node):
            continue
        weight, bias, *_ = *constants, 0.0
        if folded := folded_affine(e, node.outputs[0], weight.swapaxes(0, 1), bias):
            values = folded.weight.swapaxes(0, 1), folded.bias.astype(np.float32)
            node.inputs = [node.inputs[0], *(e.constant(x, node.inputs[1].name) for x in values)]
            e.replace(folded.result, node.outputs[0])
    e.tidy()


def choose(
    e: Editor, exclude: Sequence[str] = (), include: Sequence[str] = (), linear: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The names of the layers to quantize, in order, and the reason for each other layer."""
    layers = list(filter(is_layer, e.graph.nodes))
    for pattern in [*exclude, *include]:
        if not any(matches(layer, pattern) for layer in layers):
            raise InputError(
                f"No convolution or linear layer has a name like {pattern!r}.",
                f"Give whole parts of names such as {some(layer.name for layer in layers)}.",
            )
    offsets, decoder, decoding = _make_offsets(e), _in_decoder(e), _decoding_layers(e, layers)

    def reason(layer: gs.Node) -> str:
        if any(matches(layer, pattern) for pattern in exclude):
            return "excluded"
        if id(layer) in offsets:
            return "makes offsets or coordinates"
        if id(layer) in decoding:
            return "decodes boxes"
        if is_pinned(layer):
            return "needs FP32"
        if not _has_int8_form(e, layer):
            return "has no INT8 form"
        if any(matches(layer, pattern) for pattern in include):
            return ""
        if id(layer) in decoder:
            return "in a decoder"
        if layer.op == nodes.ATTN:
            return "" if linear else "attention"
        if "Conv" not in layer.op:
            return "" if linear else "linear"
        return _THIN if _is_thin(e, layer) else ""

    # Beside an INT8 plugin, a layer in floating point would need a copy of x for itself.
    for layer in layers:
        if layer.op == nodes.CONV and not reason(layer):
            offsets -= set(map(id, _offset_layers(layer)))
    reasons = {unpinned(n.name): "deformable" for n in e.find(*nodes.DEFORMABLE) if not is_layer(n)}
    reasons.update((layer.name, reason(layer)) for layer in layers)
    return [n for n, why in reasons.items() if not why], {n: w for n, w in reasons.items() if w}


def _has_int8_form(e: Editor, layer: gs.Node) -> bool:
    if layer.op == nodes.ATTN:
        return _has_int8_kernel(e, layer)
    weights = weights_of(layer).values
    if weights.ndim != (4 if "Conv" in layer.op else 2) or weights.dtype != np.float32:
        return False
    grouped = layer.op == "ConvTranspose" and layer.attrs.get("group", 1) > 1
    sound = weights.size and np.isfinite(weights).all() and not grouped
    return bool(sound) and (not layer.domain or _has_int8_kernel(e, layer))


def _inputs(node: gs.Node) -> dict[str, gs.Tensor]:
    return nodes.spec_of(node.op).of(node.attrs).by_role(node.inputs)


def _has_int8_kernel(e: Editor, node: gs.Node) -> bool:
    """Whether the plugin's integer kernel takes it. Any other way would be slower than FP16."""
    attrs = Plugin(e, node).attrs
    if node.op == nodes.ATTN:
        size = e.inferred[node.inputs[0]].dims[-1:]
        whole = any(isinstance(n, int) and not n % VECTOR for n in size)
        return whole and bool(attrs["softmax"]) and sum(attrs["points"]) <= MAX_POINTS
    outputs, _, _, inputs = weights_of(node).shape
    widths = inputs, inputs * attrs["groups"] // attrs["offset_groups"]
    whole = not any(n % VECTOR for n in widths) and not outputs // attrs["groups"] % _OUTPUTS
    return whole and (attrs["mask_sigmoid"] or not attrs["mask_mode"])


def _offset_layers(node: gs.Node) -> list[gs.Node]:
    """The convolutions that make its offsets and mask straight from its own input."""
    places = [tensor for role, tensor in _inputs(node).items() if role in ("offset", "mask")]
    found = [made_by(tensor, "Conv") for tensor in places]
    return [layer for layer in found if layer and layer.inputs[0] is node.inputs[0]]


def _is_thin(e: Editor, layer: gs.Node) -> bool:
    """Few channels on a large map. Not a strided stem on an image: TensorRT has kernels for it."""
    info = e.inferred[layer.inputs[0]]
    if layer.op != "Conv" or len(info.dims) != 4 or not isinstance(channels := info.dims[1], int):
        return False
    height, width = info.dims[2:]
    if not (isinstance(height, int) and isinstance(width, int) and height * width > _LARGE_MAP):
        return False
    strided = min(layer.attrs.get("strides", [1])) > 1
    is_stem = channels <= 4 and strided and not weights_of(layer).shape[0] % _PLANE
    return channels <= _PLANE // 2 and not is_stem


def last(e: Editor, layers: Sequence[gs.Node]) -> list[gs.Node]:
    """Those of `layers` that no other of them follows."""
    followed = set(map(id, upstream(e, [tensor for layer in layers for tensor in layer.inputs])))
    return [layer for layer in layers if id(layer) not in followed]


def _make_offsets(e: Editor) -> set[int]:
    """The ids of the last layers before a plugin's or a sampler's inputs other than its data."""
    samplers = e.find(*nodes.DEFORMABLE, "GridSample", "RoiAlign")
    starts = [made for node in samplers for t in node.inputs[1:] if (made := producer(t))]

    def step(node: gs.Node) -> list[gs.Node]:
        # The box that an index picks is a coordinate, and the score behind the index is not.
        computes = is_layer(node) or (node.domain and node.op != nodes.GATHER_ROWS)
        ends = computes or not e.inferred[node.outputs[0]].is_float
        return [] if ends else float_producers(e, node.inputs)

    return set(map(id, walk(starts, step)))


def _in_decoder(e: Editor) -> set[int]:
    """The ids of the nodes after a top-k, or after attention with other queries than pixels."""
    starts = e.find("TopK")
    for plugin in plugins(e, DeformAttn.op):
        queries, pixels = (e.inferred[t].dims[1:2] for t in (plugin.output, plugin.node.inputs[0]))
        # A decoder's count is fixed or an input's. One that cannot be told comes from the image.
        if queries != pixels and not any(map(is_unknown, queries)):
            starts.append(plugin.node)
    return set(map(id, downstream(starts, lambda node: node.op not in op_families.MEASURES)))


def _decoding_layers(e: Editor, layers: Sequence[gs.Node]) -> set[int]:
    """The ids of those among `layers`, whose weights are constants, that decode boxes.

    Their values are coordinates: one quantization scale, times a stride, is several pixels.
    """
    weighted = {id(layer) for layer in layers if not layer.domain}
    converting = [n for n in layers if id(n) in weighted and _converts(n, weighted)]
    return weighted & set(map(id, _around_expectations(e, weighted) + converting))


def _around_expectations(e: Editor, weighted: set[int]) -> list[gs.Node]:
    """Each sum of a softmax times constants, and what reads it up to the next layers.

    That is a distribution focal loss's integral, as a convolution, a product or a reduction.
    Attention multiplies its softmax by values that are no constants.
    """

    def is_linear(node: gs.Node) -> bool:
        variables = [tensor for tensor in operands(node) if not isinstance(tensor, gs.Constant)]
        moves = node.op in op_families.LAYOUT or node.op in ("Cast", "Exp")  # Exp undoes LogSoftmax
        return moves or (node.op in op_families.ARITHMETIC and len(variables) == 1)

    def is_sum(node: gs.Node) -> bool:
        product = node.op in ("Einsum", "Gemm", "MatMul", "Conv")
        constant = any(isinstance(tensor, gs.Constant) for tensor in node.inputs[:2])
        return (product and constant) or node.op in ("ReduceMean", "ReduceSum")

    def reads_coordinates(node: gs.Node) -> list[gs.Node]:
        return [n for n in _readers(node) if n.op in _BOX_ARITHMETIC]

    softmaxes = e.find("Softmax", "LogSoftmax") + list(filter(_is_softmax, e.find("Div")))
    bins = walk(softmaxes, lambda node: list(filter(is_linear, _readers(node))))
    sums = [reader for node in bins for reader in _readers(node) if is_sum(reader)]
    # A layer that makes many channels of a softmax's makes features, and no expectation.
    narrow = [node for node in sums if id(node) not in weighted or _is_narrow(node, inputs=False)]
    return sums + [reader for node in walk(narrow, reads_coordinates) for reader in _readers(node)]


def _readers(node: gs.Node) -> list[gs.Node]:
    """Those that compute with its outputs, and do not take them as indices or sizes."""
    own = set(map(id, node.outputs))
    return [reader for reader in consumers(node) if not own.isdisjoint(map(id, operands(reader)))]


def _is_softmax(division: gs.Node) -> bool:
    """As written by hand: exponentials over their own sum."""
    powers, total = made_by(division.inputs[0], "Exp"), made_by(division.inputs[1], "ReduceSum")
    return bool(powers and total and total.inputs[0] is division.inputs[0])


def _is_narrow(layer: gs.Node, inputs: bool) -> bool:
    """Whether it is pointwise, and each group makes (with `inputs`: and takes) a box at most."""
    shape = layer.inputs[1].shape
    if "Conv" in layer.op:
        made, taken = shape[0] // layer.attrs.get("group", 1), shape[1]
    else:
        made, taken = (shape[0], shape[-1]) if layer.attrs.get("transB") else (shape[-1], shape[0])
    return set(shape[2:]) <= {1} and max(made, taken * inputs) <= _COORDINATES


def _converts(layer: gs.Node, weighted: set[int]) -> bool:
    """Whether it applies strides, anchors or a change of format to another layer's predictions."""

    def before(node: gs.Node) -> list[gs.Node]:
        followed = node is layer or node.op in _BOX_ARITHMETIC
        return [made for t in operands(node) if (made := producer(t))] if followed else []

    narrow = bool(layer.inputs[1].shape) and _is_narrow(layer, inputs=True)
    return narrow and any(id(node) in weighted for node in walk(before(layer), before))
