"""Parser bugs and limits: what TensorRT refuses or misreads in the ops that it has.

Read in the importers of onnx-tensorrt 8.2, 8.5 and 10.2 and in TensorRT's headers. A file must
work on later targets too, so a bug counts for every version before the one whose changelog fixes
it. Attributes that only need another spelling are in `trt_deform.formats.repairs`.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Callable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from trt_deform.formats import qdq
from trt_deform_export.graph.ir import op_families
from trt_deform_export.graph.ir.editor import Editor, made_by

from . import boxes, integers
from . import workarounds as w
from .decompositions import Rewrite, decompose, integer_mod
from .uint8 import is_uint8
from .workarounds import given, value

Test = Callable[[Editor, gs.Node], object]

_MAX_TOP_K = 3840
_MAX_RANK = 8
_REDUCE = " ".join(sorted(op_families.REDUCTIONS))
_QUANTIZE = "QuantizeLinear DequantizeLinear"
_RECURRENT = "GRU LSTM RNN"
_COORDINATES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
_TO_FLOAT = "Convert the tensor with .float() first."
_CONSTANT = "Make it a constant of the model."
_EVAL = "Export the model in evaluation mode."
_STATIC = "Export with that size fixed."


@dataclass(frozen=True)
class Bug:
    """One thing that the parser refuses or misreads.

    Attributes:
        ops: those that have it, or "*".
        feature: completes "Op with …".
        test: whether a node has it.
        fixed: the first version without it.
        workaround: rewrites the node in a form that the parser reads.
        remedy: for a node that no target takes.
        fatal: whether a node that still has it is refused.
    """

    ops: str
    feature: str
    test: Test = lambda e, node: True
    fixed: tuple[int, ...] = (99,)
    workaround: Rewrite | None = None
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
    return e.inferred[node.inputs[index]].dims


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
    quantizes = node.op in op_families.QUANTIZERS  # `_not_int8` reports those
    return not quantizes and any(is_uint8(e, tensor) for tensor in node.inputs + node.outputs)


def _inner_uint8(e: Editor, node: gs.Node) -> bool:
    if node.op not in ("Cast", "Identity", *op_families.MEASURES):
        return _any_uint8(e, node)
    result = node.outputs[0]
    readers = {reader.op for reader in result.outputs}
    return is_uint8(e, result) and not e.is_output(result) and readers != {"Identity"}


def _not_int8(e: Editor, node: gs.Node) -> bool:
    stored = node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0]
    return (dtype := e.inferred[stored].dtype) is not None and dtype != np.int8


def _too_many_axes(e: Editor, node: gs.Node) -> bool:
    return any(len(e.inferred[tensor].dims) > _MAX_RANK for tensor in node.outputs)


def _mixed_power(e: Editor, node: gs.Node) -> bool:
    base, exponent = (e.inferred[tensor].dtype for tensor in node.inputs)
    return base is not None and exponent is not None and base.kind == "f" and base != exponent


def _empty_axes(e: Editor, node: gs.Node) -> bool:
    if given(node, 1) is None:
        return bool(node.attrs.get("noop_with_empty_axes"))
    return _shape(e, node, 1) == (0,)


def _early_axis(e: Editor, node: gs.Node) -> bool:
    rank = len(_shape(e, node))
    axis = node.attrs.get("axis", 0 if node.op.startswith("Arg") else -1)
    return bool(rank and axis % rank < rank - 4)


def _blends_early_axis(e: Editor, node: gs.Node) -> bool:
    last = {"linear": 3, "cubic": 2}.get(node.attrs.get("mode"), _MAX_RANK)
    sizes = zip(_shape(e, node)[:-last], e.inferred[node.outputs[0]].dims)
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
    endless = given(node, 0) is None or _any_value(0, lambda trips: trips >= w.INT32_MAX)(e, node)
    return bool(endless) and len(node.outputs) > len(node.inputs) - 2


def _negative_scan_axis(_: Editor, node: gs.Node) -> bool:
    names = "scan_input_axes", "scan_output_axes"
    return any(axis < 0 for name in names for axis in node.attrs.get(name, ()))


# fmt: off
BUGS = (
    # Types and ranks.
    Bug(_QUANTIZE, "another type than INT8", _not_int8, remedy=qdq.ADVICE),
    Bug("*", "a type that TensorRT lacks", _foreign_type, remedy="Use float32, int32 or int64."),
    Bug("*", "UINT8", _any_uint8, (8, 5)),
    Bug("*", "UINT8", _inner_uint8,
        remedy="Convert UINT8 to float before computing with it, and quantize to INT8."),
    Bug("*", f"more than {_MAX_RANK} axes", _too_many_axes, remedy="Merge neighbouring axes."),
    Bug("ArgMax ArgMin", "integers", _of_kind("iu"), (10,), integers.arg_extremum),
    Bug("ArgMax ArgMin", "a vector", lambda e, n: len(_shape(e, n)) == 1, (10,), w.arg_of_row),
    Bug("CumSum", "integers", _of_kind("iu"), (10,), integers.cumulative_sum),
    Bug("Mod", "integers", _of_kind("i"), (10,), integer_mod),  # it divides them in FP32
    Bug("Sign", "integers", _of_kind("iu"), (10,), w.via_fp32),
    Bug("Resize", "integers or booleans", _of_kind("bi"), workaround=integers.resized),
    Bug(f"{_REDUCE} DepthToSpace Pad SpaceToDepth", "booleans", _of_kind("b"),
        workaround=w.via_fp32),
    Bug("Equal Gather GatherElements GatherND", "booleans", _of_kind("b"), (8, 5), w.via_fp32),
    Bug("Where", "booleans", _of_kind("b", 1), (8, 5), w.via_fp32),
    Bug("Neg", "integers", _of_kind("i"), workaround=w.neg_as_sub),
    Bug("Relu", "integers", _of_kind("i"), workaround=w.relu_as_max),
    Bug("Pow", "integers", _of_kind("i"), (10, 12), integers.power),
    Bug("Pow", "an exponent of another type", _mixed_power, (10, 8), w.exponent_like_base),
    Bug("TopK", "integers", _of_kind("i"), (10,)),
    Bug("Erf Gemm GridSample MatMul PRelu ReduceL2 ReduceLogSum", "integers or booleans",
        _of_kind("bi"), remedy=_TO_FLOAT),
    Bug("Range", "floats computed at run time",
        lambda e, n: _of_kind("f")(e, n) and _computed(0, 1, 2)(e, n), (8, 5)),
    Bug("GridSample", "a volume", lambda e, n: len(_shape(e, n)) > 4),
    Bug("AveragePool Conv ConvTranspose LpPool MaxPool", "more than three spatial axes",
        lambda e, n: len(_shape(e, n)) > 5),
    Bug("LpPool", "one spatial axis", lambda e, n: len(_shape(e, n)) == 3,
        remedy="Add an axis of size 1, and pool in two dimensions."),
    Bug("ArgMax ArgMin Hardmax TopK", "an axis before the last four", _early_axis,
        remedy="Move that axis to the end first."),

    # Inputs that must be constant, and sizes that must be static.
    Bug("Conv ConvTranspose", "weights computed at run time", _computed(1), (8, 5)),
    Bug("Conv", "a bias computed at run time", _computed(2), (8, 5), w.separate_bias),
    # It would be added before the output padding.
    Bug("ConvTranspose", "a bias computed at run time", _computed(2), workaround=w.separate_bias),
    Bug("NonMaxSuppression", "limits computed at run time", _computed(2, 3, 4), (8, 5)),
    Bug("Resize", "scales computed at run time", _computed(2), (8, 5)),
    Bug("TopK", "k computed at run time", _computed(1), (8, 6)),
    Bug("Slice", "axes computed at run time", _computed(3), (10, 3)),
    Bug("Pad", "axes computed at run time", _computed(3), (10, 4)),
    Bug("Squeeze Unsqueeze", "axes computed at run time", _computed(1), (10, 7)),
    Bug("CumSum", "axis computed at run time", _computed(1), (10, 8)),
    Bug(_REDUCE, "axes computed at run time", _computed(1), remedy=_CONSTANT),
    Bug("OneHot", "a depth computed at run time", _computed(1),
        remedy="Give one_hot its number of classes."),
    Bug("EyeLike", "a dynamic size", _dynamic, remedy=_STATIC),
    Bug("Hardmax", "a dynamic size",
        lambda e, n: _shape(e, n) and not isinstance(_shape(e, n)[n.attrs.get("axis", -1)], int),
        remedy=_STATIC),
    Bug("Squeeze", "no axes and a dynamic size",
        lambda e, n: len(n.inputs) == 1 and "axes" not in n.attrs and _dynamic(e, n),
        remedy="Name the axes to squeeze."),

    # Silently misread.
    Bug("Shape", "start or end", lambda e, n: n.attrs, (10,), w.slice_shape),
    Bug(_REDUCE, "an empty list of axes", _empty_axes, workaround=w.no_axes),
    # 10 loses the axes of opset 18, and every version overflows from 89 on.
    Bug("ReduceLogSumExp", "inputs of an unknown type", workaround=decompose),
    # 8.5 takes three axes at most, and makes its zeros by multiplying, so that -inf gives NaN.
    Bug("Trilu", "any input", fixed=(10,), workaround=decompose, fatal=False),
    Bug("Mean", "any input", workaround=decompose, fatal=False),  # its factor is wrong in FP16
    Bug("GlobalLpPool", "an odd p",
        lambda e, n: n.attrs.get("p", 2) % 2 and not made_by(n.inputs[0], "Abs"),
        workaround=w.abs_input),
    # A label that the first two inputs share is summed over, even if it is needed later.
    Bug("Einsum", "more than two inputs", lambda e, n: len(n.inputs) > 2,
        workaround=w.pairwise_einsum, remedy="Contract two tensors at a time."),
    Bug("Conv", "computed weights and no kernel_shape",
        lambda e, n: "kernel_shape" not in n.attrs and value(e, n, 1) is None, (10, 4),
        w.kernel_shape),
    Bug("ConvTranspose", "output_shape", lambda e, n: "output_shape" in n.attrs,
        workaround=w.explicit_pads, remedy="Give its pads instead."),
    Bug("ConvTranspose", "auto_pad and output_padding",
        lambda e, n: str(n.attrs.get("auto_pad")).startswith("SAME")
        and any(n.attrs.get("output_padding", ())), remedy="Give its pads instead."),
    Bug("Resize", "axes", lambda e, n: "axes" in n.attrs, workaround=w.resize_axes),
    Bug(_QUANTIZE, "scales along no named axis",
        lambda e, n: "axis" not in n.attrs and _shape(e, n, 1) not in ((), (1,)),
        workaround=w.channel_axis),
    Bug(_RECURRENT, "layout=1", _other_than("layout", 0), remedy="Put the sequence axis first."),
    Bug("Scatter ScatterElements", "a reduction", _other_than("reduction", "none"), (10,)),
    Bug("ScatterND", "a reduction", _other_than("reduction", "none"),
        remedy="Use scatter_add or scatter_reduce, with jetpack6 or later."),
    Bug("Loop", "scan outputs and no trip count", _open_ended, remedy="Give it a trip count."),
    Bug("NonMaxSuppression", "no score threshold",  # the layer would take 0
        lambda e, n: given(n, 2) is not None and given(n, 4) is None,
        workaround=w.lowest_score_threshold),
    Bug("NonMaxSuppression", "a result that is not padded", fixed=(8, 5)),
    Bug("NonMaxSuppression", f"boxes beyond the best {boxes.MAX_CANDIDATES}",
        boxes.has_too_many_boxes, remedy=boxes.FEWER_CANDIDATES),
    Bug("NonMaxSuppression", "many boxes in several classes", boxes.shares_the_limit,
        workaround=boxes.class_by_class, remedy=boxes.FEWER_CANDIDATES),
    Bug("RoiAlign", "boxes that may be empty", boxes.divides_by_no_samples,
        workaround=boxes.zero_if_empty, remedy="Give it a sampling_ratio above 0."),
    Bug("Add Div Mod Mul Sub", "an integer beyond INT32", integers.exceeds_int32, (10,)),
    Bug("Scan", "a negative axis", _negative_scan_axis, remedy="Count its axes from the front."),

    # Options that are refused.
    Bug("Pad", "negative pads", _any_value(1, lambda pads: pads < 0), workaround=w.padding),
    Bug("Pad", "axes", lambda e, n: given(n, 3) is not None, (10,), w.padding),
    Bug("Slice", "no axes", lambda e, n: len(n.inputs) > 1 and given(n, 3) is None,
        workaround=w.slice_axes, fatal=False),
    Bug("AveragePool LpPool MaxPool", "dilations",
        lambda e, n: set(n.attrs.get("dilations", ())) - {1},
        remedy="Pool without dilation, or combine strided slices."),
    Bug("MaxPool", "indices", _more_outputs),
    Bug("LayerNormalization", "its mean or deviation as an output", _more_outputs),
    Bug("LpNormalization LpPool", "p other than 1 or 2", _other_than("p", 1, 2)),
    Bug("BatchNormalization", "training_mode", _other_than("training_mode", 0), remedy=_EVAL),
    Bug("Dropout", "training_mode",
        lambda e, n: _computed(2)(e, n) or _any_value(2, np.asarray)(e, n), remedy=_EVAL),
    Bug("Einsum", "an ellipsis", lambda e, n: "..." in n.attrs["equation"], (10, 12)),
    Bug("Einsum", "a diagonal",
        lambda e, n: any(t.count(c) > 1 for t in w.terms(n) for c in t.replace(".", "")),
        (10, 12)),
    Bug("TopK", f"k above {_MAX_TOP_K}", _any_value(1, lambda k: k > _MAX_TOP_K)),
    Bug("Resize", "antialias", _other_than("antialias", 0)),
    Bug("Resize", "mode=cubic", lambda e, n: n.attrs.get("mode") == "cubic", (8, 5)),
    Bug("Resize", "that coordinate_transformation_mode",
        _other_than("coordinate_transformation_mode", *_COORDINATES),
        remedy=f"Use one of {', '.join(_COORDINATES)}."),
    Bug("Resize", "keep_aspect_ratio_policy", _other_than("keep_aspect_ratio_policy", *w.STRETCH),
        remedy="Give the sizes themselves."),
    Bug("Resize", "interpolation across batch or channels", _blends_early_axis,
        remedy="Move the resized axes to the end first."),
    Bug("Scatter ScatterElements", "more indices than data", _more_indices_than_data,
        remedy="Pad the data to the size of the indices, and slice the result."),
    Bug(_QUANTIZE, "a zero point", _any_value(2, np.asarray), remedy=qdq.ADVICE),
    Bug("LSTM", "input_forget", _other_than("input_forget", 0)),
    Bug(_RECURRENT, "other activations in each direction", _uneven_directions),

    # The parser mixes in an FP32 constant, which a strongly typed FP16 network does not allow.
    Bug("Celu MeanVarianceNormalization", "any input", workaround=decompose, fatal=False),
    Bug("IsInf", "one sign", lambda e, n: 0 in n.attrs.values(), workaround=decompose,
        fatal=False),
    Bug("Gemm", "alpha or beta",
        lambda e, n: {n.attrs.get(k, 1) for k in ("alpha", "beta")} != {1},
        workaround=w.separate_factors, fatal=False),
    # The parser's own bias is a scalar, where the layer wants the shape of the scale.
    Bug("LayerNormalization", "no bias", lambda e, n: len(n.inputs) == 2, workaround=w.zero_bias,
        fatal=False),
    # Its plugin would load cuDNN.
    Bug("InstanceNormalization", "any input", fixed=(10,), workaround=decompose, fatal=False),
)
# fmt: on


def of(editor: Editor, node: gs.Node, version: tuple[int, ...]) -> Iterator[Bug]:
    """The bugs that a standard node meets in this version of TensorRT, or in a later one."""
    return (bug for bug in _of_op(node.op) if version < bug.fixed and bug.test(editor, node))


@lru_cache(maxsize=None)
def _of_op(op: str) -> list[Bug]:
    return [bug for name in ("*", op) for bug in BUGS if name in bug.ops.split()]
