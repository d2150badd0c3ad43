"""The passes as functions from one model to a new one."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from trt_deform.errors import InputError
from trt_deform.formats import float_types

from .core.contracts import plugins
from .core.editor import Editor, is_marked
from .core.probes import make_probes
from .core.runtime import Runner, standard_runner
from .fitting import targets
from .fusion.fusion import fuse_plugins
from .marking.marks import mark, mark_constants, set_marks
from .passes import lowering, precision
from .passes.folding import fold
from .passes.rounding import round_fp16
from .passes.speedups import speed_up

Inputs = Sequence[Mapping[str, Any]]


def _apply(model: onnx.ModelProto, *passes: Callable[[Editor], Any]) -> onnx.ModelProto:
    editor = Editor(model)
    for step in passes:
        step(editor)
    return editor.model()


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and static sizes, and remove what provably changes nothing."""
    return _apply(model, fold)


def fit_target(model: onnx.ModelProto, target: str) -> onnx.ModelProto:
    """Rewrite what the target's TensorRT lacks, or raise ExportError naming it."""
    return _apply(model, lambda editor: targets.fit(editor, target))


def mark_fp32(model: onnx.ModelProto) -> onnx.ModelProto:
    """Prefix the names of the nodes that must stay FP32 in an FP16 engine."""
    return _apply(model, mark)


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP16 graph with the same input and output types, and the marked nodes in FP32."""
    return _apply(model, mark, precision.halve, fold)


def fuse(model: onnx.ModelProto, inputs: Inputs | None = None) -> onnx.ModelProto:
    """Fold into each plugin node what surrounds it. `inputs` give the shapes to confirm at."""
    return _apply(model, fold, lambda editor: _fuse(editor, inputs))


def _fuse(editor: Editor, inputs: Inputs | None) -> None:
    if any(plugins(editor)):
        fuse_plugins(editor, make_probes(editor, inputs))


def prepare(
    model: onnx.ModelProto, target: str, fp16: bool = False, inputs: Inputs | None = None
) -> onnx.ModelProto:
    """Make an exported graph ready for the target: fold, fuse, fit, mark, and halve if asked.

    `inputs` give the shapes at which fusions are confirmed, and the values that marks go by.
    """
    targets.named(target)
    editor = Editor(model)
    precision.narrow_float64(editor)
    fold(editor)
    _fuse(editor, inputs)
    targets.fit(editor, target)
    finish(editor, fp16, target, inputs or ())
    return editor.model()


def finish(
    editor: Editor, fp16: bool = False, target: str | None = None, inputs: Inputs = ()
) -> None:
    """Mark the nodes that need FP32, and give the graph its fastest form and its final types."""
    fold(editor)
    mark(editor, inputs)
    if target and targets.named(target).version < (10,):
        speed_up(editor)
        fold(editor)
        mark(editor)
    (precision.halve if fp16 else precision.widen_marked)(editor)
    fold(editor)
    mark(editor)
    mark_constants(editor)


def lower_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with standard ONNX in place of its plugin nodes."""
    editor = lowering.opened(model)
    targets.make_readable(editor)
    scopes = tuple(f"{plugin.scope}/" for plugin in plugins(editor) if is_marked(plugin.node))
    lowering.lower_plugins(editor)
    set_marks(editor, [node for node in editor.graph.nodes if node.name.startswith(scopes)])
    finish(editor)
    return editor.model()


def run_model(
    model: onnx.ModelProto, inputs: Mapping[str, Any], extra_outputs: Iterable[str] = ()
) -> dict[str, np.ndarray]:
    """The model's outputs, and the tensors named in `extra_outputs`, computed on the CPU.

    Every FP16 tensor is rounded, and overflows, as on a GPU.
    """
    return runner(model, extra_outputs)(inputs)


def runner(model: onnx.ModelProto, extra_outputs: Iterable[str] = ()) -> Runner:
    """`run_model` as a function of the inputs, which lowers and loads the model only once."""
    editor = lowering.opened(model)
    tensors = editor.graph.tensors()
    for name in extra_outputs:
        if name not in tensors:
            raise InputError(f"The graph has no tensor {name!r}.")
        if not editor.is_output(tensors[name]):
            editor.graph.outputs.append(tensors[name])
    round_fp16(editor)
    lowering.lower_plugins(editor)
    return standard_runner(editor.model())


def is_fp16(model: onnx.ModelProto) -> bool:
    """Whether the graph computes mainly in FP16, so that its engine is an FP16 one."""
    types: dict[str, int] = {}

    def walk(graph: onnx.GraphProto) -> Iterator[float_types.Node]:
        types.update((info.name, info.type.tensor_type.elem_type) for info in graph.input)
        types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in graph.node:
            codes = [a.i for a in node.attribute if a.name in float_types.TYPE_ATTRIBUTES]
            codes += [a.t.data_type for a in node.attribute if a.HasField("t")]
            ends = tuple(node.output), tuple(node.input)
            yield float_types.Node(node.name, node.op_type, *ends, *codes[:1])
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from walk(attribute.g)

    return float_types.mainly_fp16(list(walk(model.graph)), types)


def unordered_outputs(model: onnx.ModelProto) -> list[str]:
    """The outputs whose rows along axis 1 follow a top-k, and so may be reordered by rounding."""
    editor = Editor(model)
    counts: dict[str, set[Any]] = {}
    for node in editor.graph.nodes:
        if node.op == "Shape":
            continue
        found = {count for tensor in node.inputs for count in counts.get(tensor.name, ())}
        counts.update((tensor.name, found) for tensor in node.outputs)
        if node.op == "TopK":
            shape = editor.facts[node.outputs[1]].shape
            found.add(shape[node.attrs.get("axis", -1)] if shape else None)
    unordered = []
    for output in editor.graph.outputs:
        shape, found = editor.facts[output].shape, counts.get(output.name, set())
        rows = shape[1] if shape and len(shape) > 1 else None
        # Rows or a k that are not static may be the same number.
        vague = not all(isinstance(count, int) for count in (rows, *found))
        if found and (shape is None or len(shape) > 1) and (vague or rows in found):
            unordered.append(output.name)
    return unordered
