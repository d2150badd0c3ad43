"""What TensorRT refuses or misreads in the ops that it has.

Read in the importers of onnx-tensorrt 8.2, 8.5 and 10.2 and in TensorRT's headers. A file must
work on later targets too, so a flaw counts for every version before the one whose changelog ends
it. Attributes that only need another spelling are in `trt_deform.formats.repairs`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Callable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats import int8_steps
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by

from . import boxes, integers
from . import workarounds as r
from .decompositions import Rule, integer_mod, substitute
from .uint8 import is_uint8
from .workarounds import given, value

Test = Callable[[Editor, gs.Node], object]

_MAX_TOP_K = 3840
_MAX_RANK = 8
_MAX_TRIPS = (1 << 31) - 1
_REDUCE = " ".join(sorted(op_families.REDUCTIONS))
_QUANTIZE = "QuantizeLinear DequantizeLinear"
_RECURRENT = "GRU LSTM RNN"
_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_TO_FLOAT = "Convert the tensor with .float() first."
_CONSTANT = "Make it a constant of the model."
_EVAL = "Export the model in evaluation mode."
_STATIC = "Export with that size fixed."


@dataclass(frozen=True)
class Flaw:
    """
    Attributes:
        ops: those that have it, or "*".
        feature: completes "Op with …".
        test: whether a node has it.
        fixed: the first version without it.
        restate: writes the node in another way.
        remedy: for a node that no target takes.
        fatal: whether a node that still has it is refused.
    """

    ops: str
    feature: str
    test: Test = lambda e, node: True
    fixed: tuple[int, ...] = (99,)
    restate: Rule | None = None
    remedy: str = ""
    fatal: bool = True


def _of_kind(letters: str, index: int = 0) -> Test:
    """By numpy's letters: b for booleans, i and u for integers."""
    return lambda e, node: getattr(e.inferred[node.inputs[index]].dtype, "kind", "?") in letters


def _other_than(name: str, *allowed: object) -> Test:
    """The attribute's default must be among those allowed."""
    return lambda e, node: name in node.attrs and node.attrs[name] not in allowed


def _computed(*indices: int) -> Test:
    def test(e: Editor, node: gs.Node) -> bool:
        tensors = [tensor for index in indices if (tensor := given(node, index)) is not None]
        return any(
            e.inferred[t].value is None and not made_by(t, "DequantizeLinear") for t in tensors
        )

    return test


def _shape(e: Editor, node: gs.Node, index: int = 0) -> tuple[object, ...]:
    return e.inferred[node.inputs[index]].shape or ()


def _dynamic(e: Editor, node: gs.Node) -> bool:
    return not all(isinstance(size, int) for size in _shape(e, node))


def _any_value(index: int, test: Callable[[np.ndarray], np.ndarray]) -> Test:
    return lambda e, node: (found := value(e, node, index)) is not None and test(found).any()


def _more_outputs(_: Editor, node: gs.Node) -> bool:
    return len(node.outputs) > 1


def _foreign_type(e: Editor, node: gs.Node) -> bool:
    types = (e.inferred[tensor].dtype for tensor in node.inputs + node.outputs)
    return any(t is not None and (t in ("i2", "u2", "u4", "u8") or t.kind in "cOSU") for t in types)


def _any_uint8(e: Editor, node: gs.Node) -> bool:
    tensors = (
        [] if node.op in op_families.QUANTIZERS else node.inputs + node.outputs
    )  # see _not_int8
    return any(is_uint8(e, tensor) for tensor in tensors)


def _inner_uint8(e: Editor, node: gs.Node) -> bool:
    if node.op not in ("Cast", "Identity", *op_families.MEASURES):
        return _any_uint8(e, node)
    result = node.outputs[0]
    return is_uint8(e, result) and not e.is_output(result) and _readers(result) != {"Identity"}


def _not_int8(e: Editor, node: gs.Node) -> bool:
    stored = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    return (dtype := e.inferred[stored].dtype) is not None and dtype != np.int8


def _readers(tensor: gs.Tensor) -> set[str]:
    return {reader.op for reader in tensor.outputs}


def _too_many_axes(e: Editor, node: gs.Node) -> bool:
    return any(len(e.inferred[tensor].shape or ()) > _MAX_RANK for tensor in node.outputs)


def _mixed_power(e: Editor, node: gs.Node) -> bool:
    base, exponent = (e.inferred[tensor].dtype for tensor in node.inputs)
    return base is not None and exponent is not None and base.kind == "f" and base != exponent


def _empty_axes(e: Editor, node: gs.Node) -> bool:
    if given(node, 1) is None:
        return bool(node.attrs.get("noop_with_empty_axes"))
    return _shape(e, node, 1) == (0,)


def _early_axis(e: Editor, node: gs.Node) -> bool:
    axis, rank = (
        node.attrs.get("axis", 0 if node.op.startswith("Arg") else -1),
        len(_shape(e, node)),
    )
    return bool(rank and axis % rank < rank - 4)


def _blends_early_axis(e: Editor, node: gs.Node) -> bool:
    last = {"linear": 3, "cubic": 2}.get(node.attrs.get("mode"), _MAX_RANK)
    sizes = zip(_shape(e, node)[:-last], e.inferred[node.outputs[0]].shape or ())
    return any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in sizes)


def _more_indices_than_data(e: Editor, node: gs.Node) -> bool:
    sizes = zip(_shape(e, node), _shape(e, node, 1))
    return any(isinstance(a, int) and isinstance(b, int) and a < b for a, b in sizes)


def _uneven_directions(_: Editor, node: gs.Node) -> bool:
    names = list(node.attrs.get("activations", ()))
    half = len(names) // 2
    return node.attrs.get("direction") == "bidirectional" and names[:half] != names[half:]


def _open_ended(e: Editor, node: gs.Node) -> bool:
    """The parser gives such a loop's scan outputs 1,024 rows."""
    endless = given(node, 0) is None or _any_value(0, lambda trips: trips >= _MAX_TRIPS)(e, node)
    return bool(endless) and len(node.outputs) > len(node.inputs) - 2


def _negative_scan_axis(_: Editor, node: gs.Node) -> bool:
    names = "scan_input_axes", "scan_output_axes"
    return any(axis < 0 for name in names for axis in node.attrs.get(name, ()))


def _same_padding(node: gs.Node) -> bool:
    return str(node.attrs.get("auto_pad")).startswith("SAME")


# fmt: off
FLAWS = (
    # Types and ranks.
    Flaw(_QUANTIZE, "another type than INT8", _not_int8, remedy=int8_steps.ADVICE),
    Flaw("*", "a type that TensorRT lacks", _foreign_type, remedy="Use float32, int32 or int64."),
    Flaw("*", "UINT8", _any_uint8, (8, 5)),
    Flaw("*", "UINT8", _inner_uint8,
         remedy="Convert UINT8 to float before computing with it, and quantize to INT8."),
    Flaw("*", f"more than {_MAX_RANK} axes", _too_many_axes, remedy="Merge neighbouring axes."),
    Flaw("ArgMax ArgMin", "integers", _of_kind("iu"), (10,), integers.place_of_extreme),
    Flaw("ArgMax ArgMin", "a vector", lambda e, n: len(_shape(e, n)) == 1, (10,), r.in_one_row),
    Flaw("CumSum", "integers", _of_kind("iu"), (10,), integers.running_sum),
    Flaw("Mod", "integers", _of_kind("i"), (10,), integer_mod),  # it divides them in FP32
    Flaw("Sign", "integers", _of_kind("iu"), (10,), r.on_floats),
    Flaw("Resize", "integers or booleans", _of_kind("bi"), restate=integers.resized),
    Flaw(f"{_REDUCE} DepthToSpace Pad SpaceToDepth", "booleans", _of_kind("b"),
         restate=r.on_floats),
    Flaw("Equal Gather GatherElements GatherND", "booleans", _of_kind("b"), (8, 5), r.on_floats),
    Flaw("Where", "booleans", _of_kind("b", 1), (8, 5), r.on_floats),
    Flaw("Neg", "integers", _of_kind("i"), restate=r.negation),
    Flaw("Relu", "integers", _of_kind("i"), restate=r.rectifier),
    Flaw("Pow", "integers", _of_kind("i"), (10, 12), integers.power),
    Flaw("Pow", "an exponent of another type", _mixed_power, (10, 8), r.exponent_like_base),
    Flaw("TopK", "integers", _of_kind("i"), (10,)),
    Flaw("Erf Gemm GridSample MatMul PRelu ReduceL2 ReduceLogSum", "integers or booleans",
         _of_kind("bi"), remedy=_TO_FLOAT),
    Flaw("Range", "floats computed at run time",
         lambda e, n: _of_kind("f")(e, n) and _computed(0, 1, 2)(e, n), (8, 5)),
    Flaw("GridSample", "a volume", lambda e, n: len(_shape(e, n)) > 4),
    Flaw("AveragePool Conv ConvTranspose LpPool MaxPool", "more than three spatial axes",
         lambda e, n: len(_shape(e, n)) > 5),
    Flaw("LpPool", "one spatial axis", lambda e, n: len(_shape(e, n)) == 3,
         remedy="Add an axis of size 1, and pool in two dimensions."),
    Flaw("ArgMax ArgMin Hardmax TopK", "an axis before the last four", _early_axis,
         remedy="Move that axis to the end first."),

    # Inputs that must be constant, and sizes that must be static.
    Flaw("Conv ConvTranspose", "weights computed at run time", _computed(1), (8, 5)),
    Flaw("Conv", "a bias computed at run time", _computed(2), (8, 5), r.separate_bias),
    # It would be added before the output padding.
    Flaw("ConvTranspose", "a bias computed at run time", _computed(2), restate=r.separate_bias),
    Flaw("NonMaxSuppression", "limits computed at run time", _computed(2, 3, 4), (8, 5)),
    Flaw("Resize", "scales computed at run time", _computed(2), (8, 5)),
    Flaw("TopK", "k computed at run time", _computed(1), (8, 6)),
    Flaw("Slice", "axes computed at run time", _computed(3), (10, 3)),
    Flaw("Pad", "axes computed at run time", _computed(3), (10, 4)),
    Flaw("Squeeze Unsqueeze", "axes computed at run time", _computed(1), (10, 7)),
    Flaw("CumSum", "axis computed at run time", _computed(1), (10, 8)),
    Flaw(_REDUCE, "axes computed at run time", _computed(1), remedy=_CONSTANT),
    Flaw("OneHot", "a depth computed at run time", _computed(1),
         remedy="Give one_hot its number of classes."),
    Flaw("EyeLike", "a dynamic size", _dynamic, remedy=_STATIC),
    Flaw("Hardmax", "a dynamic size",
         lambda e, n: _shape(e, n) and not isinstance(_shape(e, n)[n.attrs.get("axis", -1)], int),
         remedy=_STATIC),
    Flaw("Squeeze", "no axes and a dynamic size",
         lambda e, n: len(n.inputs) == 1 and "axes" not in n.attrs and _dynamic(e, n),
         remedy="Name the axes to squeeze."),

    # Misread without a word.
    Flaw("Shape", "start or end", lambda e, n: n.attrs, (10,), r.shape_range),
    Flaw(_REDUCE, "an empty list of axes", _empty_axes, restate=r.no_axes),
    # 10 loses the axes of opset 18, and every version overflows from 89 on.
    Flaw("ReduceLogSumExp", "inputs of an unknown type", restate=substitute),
    # 8.5 takes three axes at most, and makes its zeros by multiplying, so that -inf gives NaN.
    Flaw("Trilu", "any input", fixed=(10,), restate=substitute, fatal=False),
    Flaw("Mean", "any input", restate=substitute, fatal=False),  # its factor is wrong in FP16
    Flaw("GlobalLpPool", "an odd p",
         lambda e, n: n.attrs.get("p", 2) % 2 and not made_by(n.inputs[0], "Abs"),
         restate=r.magnitudes),
    # A label that the first two inputs share is summed over, even if it is needed later.
    Flaw("Einsum", "more than two inputs", lambda e, n: len(n.inputs) > 2, restate=r.pairs,
         remedy="Contract two tensors at a time."),
    Flaw("Conv", "computed weights and no kernel_shape",
         lambda e, n: "kernel_shape" not in n.attrs and value(e, n, 1) is None, (10, 4),
         r.kernel_shape),
    Flaw("ConvTranspose", "output_shape", lambda e, n: "output_shape" in n.attrs,
         restate=r.explicit_pads, remedy="Give its pads instead."),
    Flaw("ConvTranspose", "auto_pad and output_padding",
         lambda e, n: _same_padding(n) and any(n.attrs.get("output_padding", ())),
         remedy="Give its pads instead."),
    Flaw("Resize", "axes", lambda e, n: "axes" in n.attrs, restate=r.resize_axes),
    Flaw(_QUANTIZE, "scales along no named axis",
         lambda e, n: "axis" not in n.attrs and _shape(e, n, 1) not in ((), (1,)),
         restate=r.channel_axis),
    Flaw(_RECURRENT, "layout=1", _other_than("layout", 0), remedy="Put the sequence axis first."),
    Flaw("Scatter ScatterElements", "a reduction", _other_than("reduction", "none"), (10,)),
    Flaw("ScatterND", "a reduction", _other_than("reduction", "none"),
         remedy="Use scatter_add or scatter_reduce, with jetpack6 or later."),
    Flaw("Loop", "scan outputs and no trip count", _open_ended, remedy="Give it a trip count."),
    Flaw("NonMaxSuppression", "no score threshold",  # the layer would take 0
         lambda e, n: given(n, 2) is not None and given(n, 4) is None, restate=r.any_score),
    Flaw("NonMaxSuppression", "a result that is not padded", fixed=(8, 5)),
    Flaw("NonMaxSuppression", f"boxes beyond the best {boxes.MAX_CANDIDATES}",
         boxes.has_too_many_boxes, remedy=boxes.FEWER_CANDIDATES),
    Flaw("NonMaxSuppression", "many boxes in several classes", boxes.shares_the_limit,
         restate=boxes.class_by_class, remedy=boxes.FEWER_CANDIDATES),
    Flaw("RoiAlign", "boxes that may be empty", boxes.divides_by_no_samples,
         restate=boxes.zero_if_empty, remedy="Give it a sampling_ratio above 0."),
    Flaw("Add Div Mod Mul Sub", "an integer beyond INT32", integers.exceeds_int32, (10,)),
    Flaw("Scan", "a negative axis", _negative_scan_axis, remedy="Count its axes from the front."),

    # Options that are refused.
    Flaw("Pad", "negative pads", _any_value(1, lambda pads: pads < 0), restate=r.padding),
    Flaw("Pad", "axes", lambda e, n: given(n, 3) is not None, (10,), r.padding),
    Flaw("Slice", "no axes", lambda e, n: len(n.inputs) > 1 and given(n, 3) is None,
         restate=r.slice_axes, fatal=False),
    Flaw("AveragePool LpPool MaxPool", "dilations",
         lambda e, n: set(n.attrs.get("dilations", ())) - {1},
         remedy="Pool without dilation, or combine strided slices."),
    Flaw("MaxPool", "indices", _more_outputs),
    Flaw("LayerNormalization", "its mean or deviation as an output", _more_outputs),
    Flaw("LpNormalization LpPool", "p other than 1 or 2", _other_than("p", 1, 2)),
    Flaw("BatchNormalization", "training_mode", _other_than("training_mode", 0), remedy=_EVAL),
    Flaw("Dropout", "training_mode",
         lambda e, n: _computed(2)(e, n) or _any_value(2, np.asarray)(e, n), remedy=_EVAL),
    Flaw("Einsum", "an ellipsis", lambda e, n: "..." in n.attrs["equation"], (10, 12)),
    Flaw("Einsum", "a diagonal",
         lambda e, n: any(t.count(c) > 1 for t in r.terms(n) for c in t.replace(".", "")),
         (10, 12)),
    Flaw("TopK", f"k above {_MAX_TOP_K}", _any_value(1, lambda k: k > _MAX_TOP_K)),
    Flaw("Resize", "antialias", _other_than("antialias", 0)),
    Flaw("Resize", "mode=cubic", lambda e, n: n.attrs.get("mode") == "cubic", (8, 5)),
    Flaw("Resize", "that coordinate_transformation_mode",
         _other_than("coordinate_transformation_mode", *_COORDINATES),
         remedy=f"Use one of {', '.join(_COORDINATES)}."),
    Flaw("Resize", "keep_aspect_ratio_policy", _other_than("keep_aspect_ratio_policy", *r.STRETCH),
         remedy="Give the sizes themselves."),
    Flaw("Resize", "interpolation across batch or channels", _blends_early_axis,
         remedy="Move the resized axes to the end first."),
    Flaw("Scatter ScatterElements", "more indices than data", _more_indices_than_data,
         remedy="Pad the data to the size of the indices, and slice the result."),
    Flaw(_QUANTIZE, "a zero point", _any_value(2, np.asarray), remedy=int8_steps.ADVICE),
    Flaw("LSTM", "input_forget", _other_than("input_forget", 0)),
    Flaw(_RECURRENT, "other activations in each direction", _uneven_directions),

    # The parser mixes in an FP32 constant, which a strongly typed FP16 network does not allow.
    Flaw("Celu MeanVarianceNormalization", "any input", restate=substitute, fatal=False),
    Flaw("IsInf", "one sign", lambda e, n: 0 in n.attrs.values(), restate=substitute, fatal=False),
    Flaw("Gemm", "alpha or beta",
         lambda e, n: {n.attrs.get(k, 1) for k in ("alpha", "beta")} != {1},
         restate=r.gemm_factors, fatal=False),
    # The parser's own bias is a scalar, where the layer wants the shape of the scale.
    Flaw("LayerNormalization", "no bias", lambda e, n: len(n.inputs) == 2, restate=r.zero_bias,
         fatal=False),
    # Its plugin would load cuDNN.
    Flaw("InstanceNormalization", "any input", fixed=(10,), restate=substitute, fatal=False),
)
# fmt: on

_BY_OP: dict[str, list[Flaw]] = defaultdict(list)
for _flaw in FLAWS:
    for _op in _flaw.ops.split():
        _BY_OP[_op].append(_flaw)


def of(editor: Editor, node: gs.Node, version: tuple[int, ...]) -> Iterator[Flaw]:
    """The flaws that a standard node meets in this version of TensorRT, or in a later one."""
    for flaw in _BY_OP["*"] + _BY_OP[node.op]:
        if version < flaw.fixed and flaw.test(editor, node):
            yield flaw
