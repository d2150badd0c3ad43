"""What each JetPack's TensorRT can parse, and legalizing a graph for it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import onnx_graphsurgeon as gs

from trt_deform.errors import ExportError, InputError
from trt_deform.formats import repairs
from trt_deform.formats.float_types import names
from trt_deform.operators import nodes
from trt_deform_export.graph.analysis.shape_inference.inference import is_standard
from trt_deform_export.graph.ir.dead_code import all_nodes
from trt_deform_export.graph.ir.editor import Editor, unpinned
from trt_deform_export.graph.passes.normalize_qdq import name_kernels
from trt_deform_export.graph.passes.opsets import reduce_opset

from . import other_plugins, parser_bugs, workarounds
from .decompositions import DECOMPOSITIONS
from .parser_bugs import Bug
from .uint8 import Uint8Upcaster

# The importers of onnx-tensorrt 8.2, 8.5 and 10.2, and TensorRT's changelog up to 10.13.
_OPS_8_2 = names(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    Cast Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum
    DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor
    GRU Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual HardSigmoid Identity If InstanceNormalization IsNaN LRN LSTM LeakyRelu Less
    LessOrEqual Log LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean Min Mul Neg
    NonMaxSuppression Not Or PRelu Pad Pow QuantizeLinear RNN RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence Round Scan Scatter
    ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze
    Upsample Where"""
)
_OPS_8_5 = _OPS_8_2 | names(
    """GridSample HardSwish MeanVarianceNormalization Mod NonZero OneHot RandomNormal
    RandomNormalLike RoiAlign Shrink Trilu Xor"""
)
# GroupNormalization is left out, and so decomposed: opset 21 changed its meaning.
_OPS_10_3 = _OPS_8_5 | names("CastLike Gelu Hardmax IsInf LayerNormalization Mish")
_OPS_10_13 = _OPS_10_3 | names("BlackmanWindow HammingWindow HannWindow STFT")
_LEAVE_OUT = "Leave that step out of the model, and compute it before or after the engine."


class TargetTooOld(ExportError):
    """The graph has an op that only a newer target has."""

    #: The cause without that advice, for a model that the newer target refuses too.
    lacks: str


@dataclass(frozen=True)
class Target:
    opset: int
    #: TensorRT's.
    version: tuple[int, ...]
    ops: frozenset[str] = field(repr=False)


#: Oldest first.
TARGETS = {
    "jetpack4": Target(13, (8, 2), _OPS_8_2),
    "jetpack5": Target(17, (8, 5), _OPS_8_5),
    "jetpack6": Target(20, (10, 3), _OPS_10_3),
    "jetpack7": Target(20, (10, 13), _OPS_10_13),
}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"There is no target {name!r}.", f"Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def apply_workarounds(editor: Editor, name: str | None) -> None:
    """Decompose the ops that the target lacks, and work around its parser's bugs.

    That goes for subgraphs too, and for the nodes that this adds. With no target, it is for
    TensorRT 10.
    """
    if not name and editor.opset < 11:  # the first with all that the rewrites add
        return
    target = _effective_target(editor, name)
    graphs = [editor.graph, *editor.graph.subgraphs(recursive=True)]
    results = {id(tensor) for graph in graphs for tensor in graph.outputs}
    for graph in graphs:
        upcaster = Uint8Upcaster()
        waiting, done = graph.nodes[::-1], []
        seen: set[int] = set()
        while waiting:
            node = waiting.pop()
            if id(node) in seen or not is_standard(node, editor.opset):
                done.append(node)
                continue
            seen.add(id(node))
            # The editor adds its nodes to the end of the main graph.
            count = len(editor.graph.nodes)
            with editor.naming(unpinned(node.name)):
                workarounds.drop_unused_ports(editor, node, results)
                _rewrite_node(editor, node, target, upcaster)
            waiting += [node, *editor.graph.nodes[count:][::-1]]
            del editor.graph.nodes[count:]
        graph.nodes = done
    editor.refresh()
    editor.tidy()


def legalize(editor: Editor, name: str | None, any_plugin: bool = False) -> None:
    """After `apply_workarounds`, give the graph the target's opset and attribute spellings.

    Raises ExportError naming what the target lacks. With no target, nothing is refused; with
    `any_plugin`, no plugin node is.
    """
    target = _effective_target(editor, name)
    if name:
        _require_support(editor, name, target, any_plugin)
    else:
        standard = [node for node in all_nodes(editor.graph) if not node.domain]
        # Nothing is lost between opsets 20 and 19 but whole ops.
        if editor.opset == 20 and all(is_standard(node, target.opset) for node in standard):
            reduce_opset(editor, target.opset)
    _respell(editor)
    name_kernels(editor)


def refuse_parser_bugs(editor: Editor) -> None:
    """For a graph that no target takes. A parser stops at an op that it lacks, but may build an
    engine from an option that it ignores.
    """
    name, newest = list(TARGETS.items())[-1]
    known = [n for n in all_nodes(editor.graph) if is_standard(n, editor.opset)]
    bugs = [(n, _unsupported(editor, n, newest)) for n in known if n.op in newest.ops]
    if needs := [(node, bug, None) for node, bug in bugs if bug]:
        raise _refusal(name, needs)


def missing_plugins(editor: Editor, name: str) -> list[str]:
    """The ops that need a library of the user's. The parser's own names win, in any domain."""
    target = named(name)
    found = [node for node in all_nodes(editor.graph) if other_plugins.is_plugin(editor, node)]
    ops = [node.op for node in found if not other_plugins.is_shipped(node, target.version)]
    return [op for op in dict.fromkeys(ops) if op not in target.ops]


def _require_support(editor: Editor, name: str, target: Target, any_plugin: bool) -> None:
    needs = [
        (node, bug, _oldest(editor, node, target, 0))
        for node in all_nodes(editor.graph)
        if (bug := _unsupported(editor, node, target))
        and not (any_plugin and other_plugins.is_plugin(editor, node))
    ]
    opset = min(editor.opset, 20)
    if not needs:
        needs = [
            (node, Bug(node.op, feature), _oldest(editor, node, target, opset))
            for node, feature in reduce_opset(editor, target.opset)
        ]
    if needs:
        raise _refusal(name, needs)


def _effective_target(editor: Editor, name: str | None) -> Target:
    target = named(name) if name else replace(TARGETS["jetpack6"], opset=editor.opset)
    # Opset 20 has no name for a cubic GridSample that the parser knows; opset 19 has.
    modes = (n.attrs.get("mode") for n in all_nodes(editor.graph) if n.op == "GridSample")
    if target.opset < 20 or "cubic" not in modes:
        return target
    return replace(target, opset=19, ops=target.ops - {"Gelu", "IsInf"})


def _rewrite_node(editor: Editor, node: gs.Node, target: Target, upcaster: Uint8Upcaster) -> None:
    if not node.inputs or editor.inferred[node.inputs[0]].dtype is None:
        return
    if upcaster.upcast(editor, node) or len(node.outputs) != 1:
        return
    if node.op in target.ops:
        rewrites = [bug.workaround for bug in parser_bugs.of(editor, node, target.version)]
    else:
        rewrites = [DECOMPOSITIONS.get(node.op)]
    for rewrite in filter(None, rewrites):
        if (result := rewrite(editor, node)) is not None:
            node.op, node.attrs, node.inputs = "Identity", {}, [result]
            return


def _respell(editor: Editor) -> None:
    """As `repairs.repaired` does on the device, but the result is valid ONNX."""
    for node in all_nodes(editor.graph):
        if node.domain:
            continue
        node.attrs = {**repairs.DEFAULTS.get(node.op, {}), **node.attrs}
        name, respell = repairs.RESPELLINGS.get(node.op, ("", str))
        if node.op == "GridSample":
            if node.attrs.get(name) in ("linear", "bilinear"):  # the default, in any opset
                del node.attrs[name]
        elif name in node.attrs and (value := respell(node.attrs.pop(name))) is not None:
            node.attrs[name] = value
    editor.tidy()


def _unsupported(editor: Editor, node: gs.Node, target: Target) -> Bug | None:
    if node.domain == nodes.DOMAIN or other_plugins.is_shipped(node, target.version):
        return None
    if not is_standard(node, editor.opset) or node.op not in target.ops:
        return Bug(node.op, "")
    return next((bug for bug in parser_bugs.of(editor, node, target.version) if bug.fatal), None)


def _oldest(editor: Editor, node: gs.Node, after: Target, opset: int) -> str | None:
    """The oldest later target that takes the node, and has that opset."""
    for name, target in TARGETS.items():
        newer = target.version > after.version and target.opset >= opset
        if newer and _unsupported(editor, node, target) is None:
            return name
    return None


def _refusal(name: str, needs: Sequence[tuple[gs.Node, Bug, str | None]]) -> ExportError:
    """`needs` holds each node that is refused, why, and the oldest target that takes it."""
    parts: dict[str, str] = {}
    advised: dict[str, str] = {}
    for node, bug, oldest in needs:
        what = "::".join(filter(None, (node.domain, node.op)))
        what += bug.feature and f" with {bug.feature}"
        start = f"{what} (node {node.name!r}"
        parts.setdefault(what, start + (")" if oldest else "; in no target)"))
        advised.setdefault(what, f"{start}; needs {oldest})" if oldest else parts[what])
    found = [oldest for _, _, oldest in needs]
    remedies = (bug.remedy or _LEAVE_OUT for _, bug, oldest in needs if not oldest)
    remedy = " ".join(dict.fromkeys(remedies))
    if None not in found:
        enough = [target for target in TARGETS if target in found][-1]
        remedy = f"Use the target {enough}, the oldest that has all of them."
    title = f"{name} (TensorRT {'.'.join(map(str, TARGETS[name].version))}) lacks"
    cause, lacks = (f"{title} {', '.join(each.values())}." for each in (advised, parts))
    if not any(found):
        return ExportError(cause, remedy)
    error = TargetTooOld(cause, remedy)
    error.lacks = lacks
    return error
