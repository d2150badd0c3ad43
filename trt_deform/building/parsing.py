"""Gives an ONNX file to TensorRT's parser, and says why it is refused."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Mapping

from trt_deform import files
from trt_deform.errors import BuildError, Error, raise_if_exhausted
from trt_deform.files import quoted
from trt_deform.formats import examples, misreadings, onnx_file, qdq, repairs
from trt_deform.formats.detector import Description
from trt_deform.library import backend, others
from trt_deform.operators import nodes
from trt_deform.system.toolchain import numbers

if TYPE_CHECKING:
    from tensorrt import OnnxParser

#: Nodes that other projects export for these operators, and that `rewrite` converts.
FOREIGN_OPS = (
    "DCNv2",
    "DCNv2_2",
    "DCNv4_Plugin",
    "DeformConv",
    "DeformableAggregationPlugin",
    "DeformableAttentionAggrPlugin",
    "MMCVDeformConv2d",
    "MMCVModulatedDeformConv2d",
    "MMCVMultiScaleDeformableAttention",
    "MSDA",
    "MSDAPlugin",
    "ModulatedDeformConv2d",
    "ModulatedDeformableConv2dTRT",
    "ModulatedDeformableConv2dTRT2",
    "MultiScaleDeformableAttentionPlugin",
    "MultiScaleDeformableAttnTRT",
    "MultiScaleDeformableAttnTRT2",
    "MultiscaleDeformableAttnPlugin_TRT",
    "TRTDCNv3",
)
_NO_PLUGIN = re.compile("plugin not found|(not|cannot) find plugin", re.IGNORECASE)
_RTX_PARSER = (11,)  # TensorRT-RTX counts from 1, and has the parser of this TensorRT
#: Each target with the oldest TensorRT that reads it.
TARGETS = {"jetpack4": (8, 2), "jetpack5": (8, 5), "jetpack6": (10, 3), "jetpack7": (10, 13)}


def refuse_foreign_nodes(source: Path, graph: onnx_file.Outline) -> None:
    ops = {str(n.attributes.get("name")) if n.op == "Plugin" else n.op for n in graph.nodes}
    foreign = sorted(ops & {*FOREIGN_OPS})
    if foreign:
        raise BuildError(
            f"{source} has another project's deformable nodes: {', '.join(foreign)}.",
            f"Convert them with `trt-deform rewrite {quoted(source)} -o rewritten.onnx`, "
            "and build that.",
        )


def refuse_lowered_detector(
    source: Path, graph: onnx_file.Outline, description: Description | None
) -> None:
    """`lower` names a decoding node's NMS after it."""
    ops = {node.op for node in graph.nodes}
    if any(node.op == "NonMaxSuppression" and nodes.DECODE in node.name for node in graph.nodes):
        fault = "TensorRT's NMS considers only the best 5,000 boxes"
        # An R-CNN has one inside its network too.
        option = "" if "RoiAlign" in ops or not description else "without `--detector`"
    elif description and description.packed and nodes.FRAME not in ops:
        fault = "it takes sizes from the values of frame_layout"
        option = "with `--frame-type float32`"
    else:
        return
    other = f" For an engine with no plugin, export the model {option}, and lower that file."
    raise BuildError(
        f"{source} is a lowered detector, which runs only on the CPU: {fault}.",
        "Build the file that it was lowered from." + other * bool(option),
    )


def refuse_misread_nodes(source: Path, graph: onnx_file.Outline) -> None:
    major = _parser_version()[0]
    if found := [text for node in graph.nodes for text in misreadings.of(node, major)]:
        raise BuildError(
            f"{backend.version()} would compute {source} wrongly: it misreads {found[0]}.",
            _for_this_tensorrt(source),
        )


def _parser_version() -> tuple[int, ...]:
    trt = backend.tensorrt()
    return _RTX_PARSER if backend.is_rtx(trt) else tuple(numbers(trt.__version__))


def _for_this_tensorrt(source: Path) -> str:
    """The remedy for a node that it cannot read. Only the examples file has a model's target."""
    readable = [name for name, oldest in TARGETS.items() if oldest <= _parser_version()]
    own = None
    with suppress(Error):
        own = (saved := examples.load(source)) and saved.target
    rewrite = f"trt-deform rewrite {quoted(source)} -o rewritten.onnx"
    if own and own not in readable:
        option = f"--target {readable[-1]}"
        return f"The file is for {own}. Export it with `{option}`, or run `{rewrite} {option}`."
    if own:
        return (
            f"The file's target suits this TensorRT. If an earlier release wrote it, run "
            f"`{rewrite}`. If not, please report this, with the output of --verbose."
        )
    return f"Run `{rewrite}`, which writes that in another way or says what it needs."


def parse(
    parser: OnnxParser, source: Path, graph: onnx_file.Outline, model: bytes | None = None
) -> None:
    """`graph` is the outline of the file, or of the `model` that is parsed in its place."""
    start = backend.mark()
    data = repairs.repaired(model or source.read_bytes())
    try:
        if parser.parse(data, str(files.beside_weights(source).absolute())):
            return
    except RuntimeError as failure:  # as where a library of its own plugins is missing
        raise_if_exhausted(failure)
        cause = f"TensorRT could not parse {source}: {failure}"
        raise BuildError(cause, "Install the whole of TensorRT, with its plugins.") from failure
    found, missing, ops = [], {}, []
    for error in map(parser.get_error, range(parser.num_errors)):
        known = 0 <= error.node() < len(graph.outer_ops)  # TensorRT 8 gives only its number
        domain, op = graph.outer_ops[error.node()] if known else ("", "")
        found.append(f"{op}: {error}" if op else str(error))
        ops.append(op)
        if op and _NO_PLUGIN.search(str(error)):
            missing[op] = domain
    if missing:
        raise _missing_plugins(source, missing)
    logged = backend.errors_since(start)
    raise BuildError(
        *backend.explain(
            f"{backend.version()} could not parse {source}",
            found + [text for text in logged if backend.PLUGIN_PREFIX in text] or logged,
            qdq.ADVICE if qdq.are_refused(graph, ops) else _for_this_tensorrt(source),
        )
    )


def _missing_plugins(source: Path, domains: Mapping[str, str]) -> BuildError:
    """The parser takes every op that it does not know for a plugin, the standard ones too."""
    cause = (
        f"{backend.version()} could not parse {source}, which needs a plugin that is not loaded: "
        f"there is no op or plugin named {', '.join(domains)}."
    )
    if nodes.DOMAIN in domains.values():
        return BuildError(cause, "Use the release of trt-deform that wrote the file.")
    standard = f" If it is a standard op: {_for_this_tensorrt(source)}"
    return BuildError(cause, others.remedy() + standard * ("" in domains.values()))
