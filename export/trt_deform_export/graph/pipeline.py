"""The list of passes, and the functions from one model to a new one that go through it."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from trt_deform.errors import ExportError, InputError
from trt_deform.operators import nodes

from .analysis.input_search import Search
from .analysis.probes import Example, Probe
from .compat import other_plugins, targets
from .fusion.chains.fuse import fuse_chains, unfuse_chains
from .fusion.epilogues import fold_frozen_norms
from .fusion.fuse_dense_attention import fuse_dense_attention
from .fusion.fuse_frame import fuse_frame
from .fusion.fuse_norms import fuse_norms
from .fusion.fuse_plugins import fuse_plugins
from .fusion.fuse_rows import fuse_rows
from .fusion.fuse_transposes import fuse_transposes
from .fusion.fuse_upsampling import fuse_upsampling
from .fusion.merge_offsets import merge_offsets
from .fusion.merge_values import merge_values
from .importers import converting, foreign, foreign_decompositions
from .importers.converting import RewriteReport
from .ir import weights
from .ir.editor import Editor, is_pinned, unpinned
from .ir.onnx_runtime import Runner, standard_runner, typed_inputs
from .ir.plugin_nodes import plugins
from .passes import lowering, normalize_qdq
from .passes.assignments_to_concat import join_assignments
from .passes.batch_first import put_batch_first
from .passes.broadcast_masks import broadcast_masks
from .passes.cancel_transposes import cancel_transposes
from .passes.constant_folding import fold
from .passes.fast_forms import use_fast_forms
from .passes.gather_before_linear import pick_rows_first
from .passes.merge_branches import merge_branches
from .passes.opsets import raised
from .passes.pair_columns import pair_columns
from .precision import float_conversion
from .precision.fp32_pins import pin_constants, pin_fp32, set_pins

# Slice, Clip and Resize take inputs rather than attributes from here on.
_OLDEST_OPSET = 11
_DEFAULT_TARGETS = ("jetpack5", "jetpack6", "jetpack7")


class Task(Flag):
    EXPORT = auto()
    REWRITE = auto()
    LOWER = auto()


@dataclass
class Job:
    """What the passes work on. With no `target`, rewriting chooses one and lowering needs none."""

    task: Task
    editor: Editor
    target: str | None = None
    fp16: bool = False
    examples: Sequence[Example] = ()
    search: Search = field(default_factory=lambda: Search(batch_of_one=False))
    probes: Sequence[Probe] = ()
    #: The inputs that a rewritten graph is to be checked on.
    tried: list[Example] = field(default_factory=list)
    report: RewriteReport = field(default_factory=RewriteReport)
    #: The names of nodes that need FP32 for a reason that the graph no longer shows.
    pinned: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Pass:
    """One step of the pipeline, which `tasks` take if `when` holds as its turn comes.

    With `then_fold`, constant folding follows, unless `run` returns False for no change.
    """

    name: str
    run: Callable[[Job], object]
    tasks: Task
    then_fold: bool = False
    when: Callable[[Job], bool] = lambda _: True


def _convert_foreign(job: Job) -> None:
    editor = job.editor
    float_conversion.downcast_float64(editor)
    earlier = {node.name for node in editor.graph.nodes}
    other_plugins.declare_types(editor)
    converting.convert_foreign(editor, job.examples, job.report)
    added = [node for node in editor.graph.nodes if node.name not in earlier]
    job.pinned = {unpinned(node.name) for node in added if is_pinned(node)}


def _find_probes(job: Job) -> None:
    if job.task is Task.REWRITE or any(plugins(job.editor)):
        found, spare = job.search.probes(job.editor, job.examples)
        job.probes, job.tried = found + spare, [probe.example for probe in found]


def _convert_grid_samples(job: Job) -> None:
    converting.convert_grid_samples(job.editor, job.probes, job.report)


def _fuse_plugins(job: Job) -> None:
    for name, parts in fuse_plugins(job.editor, job.probes).items():
        job.report.fused.append(f"{name}: {'; '.join(parts)}")
    if not job.probes:
        job.report.notes.append(
            "Fusions that depend on shapes were not tried: give --shapes or --inputs."
        )
    job.probes = ()


def _apply_workarounds(job: Job) -> None:
    targets.apply_workarounds(job.editor, job.target)


def _legalize(job: Job) -> None:
    targets.legalize(job.editor, job.target, any_plugin=job.task is Task.REWRITE)


def _choose_target(job: Job) -> None:
    """Legalize copies for the target that was asked for, or for the defaults until one takes it."""
    model, shared = job.editor.split()
    job.editor.discard()
    asked, refusals = job.target, []
    for name in [asked] if asked else [*_DEFAULT_TARGETS, None]:
        job.editor, job.target, job.report.target = Editor(model, shared), name, name
        try:
            _run(job, LEGALIZATION if name else LEGALIZATION - {"downcast_float64"})
            break
        except ExportError as refusal:
            if name == asked:
                raise
            refusals.append(refusal.cause)
            job.editor.discard()
    if name:
        job.report.notes += [f"The file is for {name} and later.", *refusals[-1:]]
    else:
        targets.refuse_parser_bugs(job.editor)
        job.report.warnings.append(f"The file fits no target: {refusals[-1]}")
    name = name or _DEFAULT_TARGETS[-1]
    if ops := ", ".join(targets.missing_plugins(job.editor, name)):
        job.report.warnings.append(
            f"The file keeps plugin nodes that {name}'s TensorRT does not have: {ops}. "
            "Pass their library to build, verify and run with --plugins."
        )


def _fuse_norms(job: Job) -> None:
    _pin_within(job.editor, job.pinned)
    fuse_transposes(job.editor)
    set_pins(job.editor, fuse_norms(job.editor))


def _put_batch_first(job: Job) -> bool:
    return put_batch_first(job.editor, job.pinned)


def _cancel_transposes(job: Job) -> None:
    job.pinned |= cancel_transposes(job.editor)


def _fuse_chains(job: Job) -> None:
    fuse_chains(job.editor, job.fp16)
    if _has_chains(job):
        fold(job.editor)
        _pin(job)


def _unfuse_chains(job: Job) -> None:
    job.pinned |= unfuse_chains(job.editor)


def _lower_plugins(job: Job) -> None:
    scopes = {plugin.scope for plugin in plugins(job.editor) if is_pinned(plugin.node)}
    scopes |= {unpinned(node.name) for node in job.editor.find(nodes.FRAME, nodes.DECODE)}
    lowering.lower_plugins(job.editor)
    _pin_within(job.editor, scopes)


def _pin(job: Job, examples: Sequence[Example] = ()) -> None:
    _pin_within(job.editor, job.pinned)
    pin_fp32(job.editor, examples)


def _measure_and_pin(job: Job) -> None:
    # An invented shape repeats the given values, so it would measure nothing new.
    _pin(job, job.examples or (job.tried if job.task is Task.REWRITE else ()))


def _pin_within(editor: Editor, scopes: set[str]) -> None:
    """A node that replaces a pinned one loses the pin, but is named after it."""

    def is_within(name: str) -> bool:
        return any(name[:end] in scopes for end, letter in enumerate(name) if letter == "/")

    if scopes:
        set_pins(editor, [node for node in editor.graph.nodes if is_within(node.name)])


def _convert_floats(job: Job) -> None:
    _pin_within(job.editor, job.pinned)
    (float_conversion.convert_to_fp16 if job.fp16 else float_conversion.upcast_pinned)(job.editor)


def _on_graph(edit: Callable[[Editor], object]) -> Callable[[Job], object]:
    return lambda job: edit(job.editor)


def _has_target(job: Job) -> bool:
    return job.target is not None


def _may_add_plugins(job: Job) -> bool:
    """A graph with no deformable layer gets no node that would make it need the library."""
    return _has_target(job) and bool(job.editor.find(*nodes.DEFORMABLE))


def _has_chains(job: Job) -> bool:
    return bool(job.editor.find(nodes.CHAIN))


_BUILD = Task.EXPORT | Task.REWRITE
_STORED = Task.REWRITE | Task.LOWER
_ALL = _BUILD | Task.LOWER

PASSES = (
    Pass("convert_foreign", _convert_foreign, Task.REWRITE),
    Pass("unfuse_chains", _unfuse_chains, _STORED, then_fold=True, when=_has_chains),
    Pass("downcast_float64", _on_graph(float_conversion.downcast_float64), _BUILD, then_fold=True),
    Pass("normalize_qdq", _on_graph(normalize_qdq.normalise), _BUILD, then_fold=True),
    Pass("find_probes", _find_probes, _BUILD),
    Pass("convert_grid_samples", _convert_grid_samples, Task.REWRITE),
    Pass("fuse_plugins", _fuse_plugins, _BUILD, then_fold=True),
    Pass("assignments_to_concat", _on_graph(join_assignments), _BUILD, then_fold=True),
    # Folding has made sizes constant that the first shape inference could not follow.
    Pass("infer_shapes_again", _on_graph(Editor.refresh), Task.EXPORT, then_fold=True),
    Pass("gather_before_linear", _on_graph(pick_rows_first), _BUILD, then_fold=True),
    Pass("broadcast_masks", _on_graph(broadcast_masks), _BUILD, then_fold=True),
    Pass("fold_frozen_norms", _on_graph(fold_frozen_norms), _BUILD),
    Pass("merge_branches", _on_graph(merge_branches), _BUILD),
    Pass("pair_columns", _on_graph(pair_columns), _BUILD),
    Pass("apply_workarounds", _apply_workarounds, Task.EXPORT | Task.LOWER, then_fold=True),
    Pass("legalize", _legalize, Task.EXPORT | Task.LOWER),
    Pass("choose_target", _choose_target, Task.REWRITE),
    Pass("fold", _on_graph(fold), _BUILD),
    Pass("fuse_norms", _fuse_norms, _BUILD, then_fold=True, when=_may_add_plugins),
    Pass("fuse_frame", lambda job: fuse_frame(job.editor, job.target), _BUILD),
    Pass("lower_plugins", _lower_plugins, Task.LOWER, then_fold=True),
    Pass("pin_fp32", _measure_and_pin, _ALL),
    Pass("fuse_upsampling", _on_graph(fuse_upsampling), _BUILD, when=_may_add_plugins),
    Pass("fast_forms", _on_graph(use_fast_forms), _BUILD, when=_has_target),
    Pass("fuse_dense_attention", _on_graph(fuse_dense_attention), _BUILD, when=_may_add_plugins),
    Pass("fuse_rows", _on_graph(fuse_rows), _BUILD, when=_may_add_plugins),
    Pass("fold_new_forms", _on_graph(fold), _BUILD, when=_has_target),
    Pass("batch_first", _put_batch_first, _BUILD, then_fold=True, when=_may_add_plugins),
    Pass("cancel_transposes", _cancel_transposes, _BUILD, True, _may_add_plugins),
    Pass("pin_new_forms", _pin, _BUILD, when=_has_target),
    Pass("fuse_chains", _fuse_chains, _BUILD, when=_may_add_plugins),
    Pass("merge_values", _on_graph(merge_values), _BUILD, when=_may_add_plugins),
    Pass("merge_offsets", _on_graph(merge_offsets), _BUILD, when=_may_add_plugins),
    Pass("convert_floats", _convert_floats, _ALL, then_fold=True),
    Pass("pin_casts", _pin, _ALL),
    Pass("pin_constants", _on_graph(pin_constants), _ALL),
)
#: The passes after which a target's parser reads the graph.
LEGALIZATION = frozenset({"downcast_float64", "apply_workarounds", "legalize"})


def run_passes(job: Job, only: Collection[str] | None = None) -> onnx.ModelProto:
    """The model after the passes of the job's task, or those that `only` names, in their order."""
    # The cycle collector would go through a growing graph again and again, and no weight waits
    # for it: see `wiring.Variable.to_constant`.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _run(job, only)
        return job.editor.close()
    finally:
        if collecting:
            gc.enable()


def _run(job: Job, only: Collection[str] | None) -> None:
    if unknown := set(only or ()) - {each.name for each in PASSES}:
        raise ValueError(f"There is no pass named {', '.join(sorted(unknown))}.")
    for each in PASSES:
        selected = job.task in each.tasks if only is None else each.name in only
        if selected and each.when(job) and each.run(job) is not False and each.then_fold:
            fold(job.editor)


def prepare(
    model: onnx.ModelProto,
    target: str,
    fp16: bool = False,
    inputs: Sequence[Example] | None = None,
) -> onnx.ModelProto:
    """Make an exported graph ready for the target: fold, fuse, legalize, pin, and set its types.

    `inputs` give the shapes at which fusions are confirmed, and the values that pins go by.
    """
    return run_passes(Job(Task.EXPORT, Editor(model), target, fp16, inputs or ()))


def finish_again(editor: Editor, target: str | None, fp16: bool) -> onnx.ModelProto:
    """For a prepared graph, after nodes were added with their pins."""
    only = LEGALIZATION | {"fuse_frame", "convert_floats", "pin_constants"}
    pinned = {unpinned(node.name) for node in editor.graph.nodes if is_pinned(node)}
    return run_passes(Job(Task.EXPORT, editor, target, fp16, pinned=pinned), only)


def rewrite_model(
    model: onnx.ModelProto,
    examples: Sequence[Example],
    target: str | None,
    fp16: bool,
    search: Search | None = None,
) -> tuple[onnx.ModelProto, RewriteReport, list[Example]]:
    """The new model, the report, and the inputs to check it on: `examples`, then invented ones."""
    job = Job(Task.REWRITE, opened_foreign(model), target, fp16, examples, search or Search())
    return run_passes(job), job.report, job.tried


def lower_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with standard ONNX in place of its plugin nodes."""
    return run_passes(Job(Task.LOWER, lowering.opened(model)))


def opened_foreign(model: onnx.ModelProto) -> Editor:
    """A model from elsewhere, at an opset in which its nodes can be converted."""
    samples = any(node.op_type in foreign_decompositions.SAMPLERS for node in model.graph.node)
    return Editor(raised(model, lowering.OPSET if samples else _OLDEST_OPSET))


def decomposed(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself, or a copy with standard ONNX for the plugin nodes that are known here.

    Each node is written out by itself: nothing is folded, fused or legalized.
    """
    if not any(n.op_type in foreign.OPS or n.domain == nodes.DOMAIN for n in model.graph.node):
        return model
    job = Job(Task.REWRITE, opened_foreign(model))
    editor = lowering.opened(run_passes(job, {"convert_foreign"}))
    float_conversion.upcast_all(editor)
    lowering.lower_plugins(editor)
    return editor.close()


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP16 graph with the same input and output types, and the pinned nodes in FP32."""
    job = Job(Task.EXPORT, Editor(model), fp16=True)
    return run_passes(job, {"fold", "pin_fp32", "convert_floats"})


def unchained(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP32 graph as it was prepared, but with layers in place of its chains."""
    only = "unfuse_chains fuse_norms pin_fp32 fast_forms fold_new_forms pin_new_forms"
    # Every target has the same forms.
    return run_passes(Job(Task.EXPORT, Editor(model), _DEFAULT_TARGETS[0]), only.split())


def rechained(model: onnx.ModelProto, fp16: bool) -> onnx.ModelProto:
    """After `unchained`, for the layers that are still in floating point."""
    job = Job(Task.EXPORT, Editor(model), _DEFAULT_TARGETS[0], fp16)
    return run_passes(job, {"fuse_chains", "pin_constants"})


def run_model(
    model: onnx.ModelProto, inputs: Mapping[str, ArrayLike], extra_outputs: Iterable[str] = ()
) -> dict[str, np.ndarray]:
    """The model's outputs, and the tensors named in `extra_outputs`, computed on the CPU.

    Every FP16 tensor is rounded, and overflows, as on a GPU.
    """
    return runner(model, extra_outputs)(inputs)


def runner(model: onnx.ModelProto, extra_outputs: Iterable[str] = (), only: bool = False) -> Runner:
    """`run_model` as a function of the inputs, which lowers and loads the model only once.

    With `only`, it computes no more than `extra_outputs`.
    """
    editor = lowering.opened(weights.as_inputs(model))
    tensors = editor.graph.tensors()
    outputs = {tensor.name: tensor for tensor in editor.graph.outputs if not only}
    for name in extra_outputs:
        if name not in tensors:
            raise InputError(f"The graph has no tensor {name!r}.")
        outputs[name] = tensors[name]
    editor.set_outputs(outputs.values())
    lowering.lower_plugins(editor, nodes.CHAIN)  # which rounds the value of each step
    float_conversion.round_fp16(editor)
    lowering.lower_plugins(editor)
    lowered, arrays = editor.close(), weights.arrays(model)
    run = standard_runner(lowered)
    own = onnx.ModelProto()
    own.graph.input.extend(info for info in lowered.graph.input if info.name not in arrays)
    return lambda inputs: run({**typed_inputs(own, inputs), **arrays})
