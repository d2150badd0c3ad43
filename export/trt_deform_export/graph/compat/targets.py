"""What each JetPack's TensorRT can parse, and fitting a graph to it."""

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

from . import decompositions, other_plugins, parser_bugs, workarounds
from .uint8 import Carriers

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


@dataclass(frozen=True)
class Target:
    opset: int
    tensorrt: str
    ops: frozenset[str] = field(repr=False)

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.tensorrt.split("."))


#: Oldest first.
TARGETS = {
    "jetpack4": Target(13, "8.2", _OPS_8_2),
    "jetpack5": Target(17, "8.5", _OPS_8_5),
    "jetpack6": Target(20, "10.3", _OPS_10_3),
    "jetpack7": Target(20, "10.13", _OPS_10_13),
}


def named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"There is no target {name!r}.", f"Choose one of {', '.join(TARGETS)}.")
    return TARGETS[name]


def apply_workarounds(editor: Editor, name: str | None) -> None:
    """Write in another way what the target lacks or misreads; with none, what TensorRT 10 does."""
    if name or editor.opset >= 11:  # the first with all that the rules write
        _restate(editor, _goal(editor, name))


def legalize(editor: Editor, name: str | None, any_plugin: bool = False) -> None:
    """Give a restated graph the target's opset and spellings, or raise ExportError naming what
    the target lacks. With no target, nothing is refused; with `any_plugin`, no plugin node is.
    """
    target = _goal(editor, name)
    if name:
        _demand(editor, name, target, any_plugin)
    else:
        standard = [node for node in all_nodes(editor.graph) if not node.domain]
        # Nothing is lost between opsets 20 and 19 but whole ops.
        if editor.opset == 20 and all(is_standard(node, target.opset) for node in standard):
            reduce_opset(editor, target.opset)
    _respell(editor)
    name_kernels(editor)


def refuse_parser_bugs(editor: Editor) -> None:
    """For a graph that fits no target. A parser stops at an op that it lacks, but may build an
    engine from an option that it ignores.
    """
    name, newest = list(TARGETS.items())[-1]
    known = [n for n in all_nodes(editor.graph) if is_standard(n, editor.opset)]
    flawed = [(n, _lacks(editor, n, newest)) for n in known if n.op in newest.ops]
    if needs := [(node, flaw, None) for node, flaw in flawed if flaw]:
        raise _refusal(name, needs)


def missing_plugins(editor: Editor, name: str) -> list[str]:
    """The ops that need a library of the user's. The parser's own names win, in any domain."""
    target = named(name)
    found = [node for node in all_nodes(editor.graph) if other_plugins.is_plugin(editor, node)]
    ops = [node.op for node in found if not other_plugins.is_shipped(node, target.version)]
    return [op for op in dict.fromkeys(ops) if op not in target.ops]


def _demand(editor: Editor, name: str, target: Target, any_plugin: bool) -> None:
    needs = [
        (node, flaw, _oldest(editor, node, target, 0))
        for node in all_nodes(editor.graph)
        if (flaw := _lacks(editor, node, target))
        and not (any_plugin and other_plugins.is_plugin(editor, node))
    ]
    opset = min(editor.opset, 20)
    if not needs:
        needs = [
            (node, parser_bugs.Flaw(node.op, feature), _oldest(editor, node, target, opset))
            for node, feature in reduce_opset(editor, target.opset)
        ]
    if needs:
        raise _refusal(name, needs)


def _goal(editor: Editor, name: str | None) -> Target:
    target = named(name) if name else replace(TARGETS["jetpack6"], opset=editor.opset)
    # Opset 20 has no name for a cubic GridSample that the parser knows; opset 19 has.
    modes = (n.attrs.get("mode") for n in all_nodes(editor.graph) if n.op == "GridSample")
    if target.opset < 20 or "cubic" not in modes:
        return target
    return replace(target, opset=19, ops=target.ops - {"Gelu", "IsInf"})


def _restate(editor: Editor, target: Target) -> None:
    """In subgraphs too, and in what the rules themselves write."""
    graphs = [editor.graph, *editor.graph.subgraphs(recursive=True)]
    results = {id(tensor) for graph in graphs for tensor in graph.outputs}
    for graph in graphs:
        carriers = Carriers()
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
                _restate_node(editor, node, target, carriers)
            waiting += [node, *editor.graph.nodes[count:][::-1]]
            del editor.graph.nodes[count:]
        graph.nodes = done
    editor.refresh()
    editor.tidy()


def _restate_node(editor: Editor, node: gs.Node, target: Target, carriers: Carriers) -> None:
    if not node.inputs or editor.inferred[node.inputs[0]].dtype is None:
        return
    if carriers.widen(editor, node):
        return
    rules: list[decompositions.Rule]
    if node.op not in target.ops:
        rules = [decompositions.substitute] if node.op in decompositions.SUBSTITUTES else []
    else:
        rules = [
            flaw.restate for flaw in parser_bugs.of(editor, node, target.version) if flaw.restate
        ]
    for rule in rules if len(node.outputs) == 1 else []:
        if (result := rule(editor, node)) is not None:
            node.op, node.attrs, node.inputs = "Identity", {}, [result]
            return


def _respell(editor: Editor) -> None:
    """As `repaired` does, but the result is valid ONNX."""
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


def _lacks(editor: Editor, node: gs.Node, target: Target) -> parser_bugs.Flaw | None:
    if node.domain == nodes.DOMAIN or other_plugins.is_shipped(node, target.version):
        return None
    if not is_standard(node, editor.opset) or node.op not in target.ops:
        return parser_bugs.Flaw(node.op, "")
    return next((flaw for flaw in parser_bugs.of(editor, node, target.version) if flaw.fatal), None)


def _oldest(editor: Editor, node: gs.Node, after: Target, opset: int) -> str | None:
    for name, target in TARGETS.items():
        newer = target.version > after.version and target.opset >= opset
        if newer and _lacks(editor, node, target) is None:
            return name
    return None


def _refusal(
    name: str, needs: Sequence[tuple[gs.Node, parser_bugs.Flaw, str | None]]
) -> ExportError:
    parts: dict[str, str] = {}
    for node, flaw, oldest in needs:
        what = "::".join(filter(None, (node.domain, node.op)))
        what += flaw.feature and f" with {flaw.feature}"
        where = f"needs {oldest}" if oldest else "in no target"
        parts.setdefault(what, f"{what} (node {node.name!r}; {where})")
    found = [oldest for _, _, oldest in needs]
    remedies = (flaw.remedy or _LEAVE_OUT for _, flaw, oldest in needs if not oldest)
    remedy = " ".join(dict.fromkeys(remedies))
    if None not in found:
        enough = [target for target in TARGETS if target in found][-1]
        remedy = f"Use the target {enough}, the oldest that has all of them."
    lacks = ", ".join(parts.values())
    return ExportError(f"{name} (TensorRT {TARGETS[name].tensorrt}) lacks {lacks}.", remedy)
