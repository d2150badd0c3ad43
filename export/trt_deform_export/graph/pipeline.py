"""The list of passes, and the functions from one model to a new one that go through it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx
from numpy.typing import ArrayLike

from trt_deform.errors import ExportError, InputError
from trt_deform.operators import nodes

from .analysis.guesses import Search
from .analysis.probes import Example, Probe, make_probes
from .compat import other_plugins, targets
from .fusion.channels_first import fuse_layouts
from .fusion.dense_attn import fuse_dense_attention
from .fusion.fusion import fuse_plugins
from .fusion.norms import fuse_norms
from .fusion.upsampling import fuse_upsampling
from .importers import converting, foreign, foreign_decompositions, oversized
from .importers.converting import RewriteReport
from .ir import weights
from .ir.editor import Editor, is_pinned, unpinned
from .ir.onnx_runtime import Runner, standard_runner, typed_inputs
from .ir.plugin_nodes import plugins
from .passes import lowering, manager, normalize_qdq
from .passes.assignments_to_concat import join_assignments
from .passes.constant_folding import fold
from .passes.gather_before_linear import pick_rows_first
from .passes.manager import Pass, State
from .passes.myelin_fences import add_fences, remove_fences
from .passes.opsets import raised
from .passes.tensorrt8_forms import speed_up
from .precision import float_conversion
from .precision.fp16_emulation import round_fp16
from .precision.fp32_pins import pin_constants, pin_fp32, set_pins

# Slice, Clip and Resize take inputs rather than attributes from here on.
_OLDEST_OPSET = 11
_DEFAULT_TARGETS = ("jetpack5", "jetpack6", "jetpack7")


class Task(Enum):
    PREPARE = auto()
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
    probes: Sequence[Probe] = ()
    #: The inputs that a rewritten graph is to be checked on.
    tried: list[Example] = field(default_factory=list)
    report: RewriteReport = field(default_factory=RewriteReport)
    search: Search = field(default_factory=Search)
    #: The names of nodes that need FP32 for a reason that the graph no longer shows.
    exact: set[str] = field(default_factory=set)


def _fold(job: Job) -> None:
    fold(job.editor)


def _keep_marks(job: Job) -> None:
    """Folding drops the mark of a node that it replaces, but names the new one after it."""
    if job.exact:
        set_pins(job.editor, [n for n in job.editor.graph.nodes if _is_within(n.name, job.exact)])


def _mark(job: Job) -> None:
    _keep_marks(job)
    pin_fp32(job.editor)


def _narrow(job: Job) -> None:
    float_conversion.narrow_float64(job.editor)


def _convert_foreign(job: Job) -> None:
    editor = job.editor
    other_plugins.declare_types(editor)
    lax = {node.name for node in editor.graph.nodes if foreign.reads_any_size(node)}
    earlier = {node.name for node in editor.graph.nodes}
    converting.convert_foreign(editor, job.report)
    marked = {node.name for node in editor.graph.nodes if is_pinned(node)}
    job.exact = set(map(unpinned, marked - earlier))
    if lax:
        oversized.mend_dynamic(editor, lax, job.examples[:1])


def _normalise_quantizers(job: Job) -> None:
    if normalize_qdq.normalise(job.editor):
        fold(job.editor)


def _probe(job: Job) -> None:
    if job.task is Task.REWRITE:
        found, spare = job.search.probes(job.editor, job.examples)
        job.probes, job.tried = found + spare, [probe.example for probe in found]
    elif any(plugins(job.editor)):
        job.probes = make_probes(job.editor, job.examples)


def _convert_grid_samples(job: Job) -> None:
    converting.convert_grid_samples(job.editor, job.probes, job.report)


def _fuse(job: Job) -> None:
    for name, parts in fuse_plugins(job.editor, job.probes).items():
        job.report.fused.append(f"{name}: {'; '.join(parts)}")
    if not job.probes:
        job.report.notes.append(
            "Fusions that depend on shapes were not tried: give --shapes or --inputs."
        )
    job.probes = ()


def _join_assignments(job: Job) -> None:
    if join_assignments(job.editor):
        fold(job.editor)


def _pick_rows_first(job: Job) -> None:
    if pick_rows_first(job.editor):
        fold(job.editor)


def _infer_again(job: Job) -> None:
    """Folding has made sizes constant that the first inference could not follow."""
    job.editor.refresh()


def _restate(job: Job) -> None:
    targets.apply_workarounds(job.editor, job.target)


def _fit(job: Job) -> None:
    targets.legalize(job.editor, job.target, any_plugin=job.task is Task.REWRITE)


def _fit_oldest(job: Job) -> None:
    """Fit copies to the target that was asked for, or else to the defaults until one takes it."""
    model, shared = job.editor.split()
    job.editor.discard()
    refusals = []
    for name in [job.target] if job.target else [*_DEFAULT_TARGETS, None]:
        trial = replace(job, editor=Editor(model, shared), target=name)
        try:
            manager.run(trial, (_NARROW, _RESTATE, _FIT) if name else (_READABLE, _FIT), UPKEEP)
            break
        except ExportError as refusal:
            if job.target or not name:
                raise
            refusals.append(refusal.cause)
            trial.editor.discard()
    job.editor, job.target, job.report.target = trial.editor, name, name
    if name:
        job.report.notes += [f"The file is for {name} and later.", *refusals[-1:]]
    else:
        targets.refuse_parser_bugs(job.editor)
        job.report.warnings.append(f"The file fits no target: {refusals[-1]}")


def _name_plugins(job: Job) -> None:
    name = job.target or _DEFAULT_TARGETS[-1]
    if ops := ", ".join(targets.missing_plugins(job.editor, name)):
        job.report.warnings.append(
            f"The file keeps plugin nodes that {name}'s TensorRT does not have: {ops}. "
            "Pass their library to build, verify and run with --plugins."
        )


def _takes_stand_ins(job: Job) -> bool:
    """A graph with no deformable layer gets no node that would make it need the library."""
    return _is_for_tensorrt_8(job) and bool(job.editor.find(*nodes.DEFORMABLE))


def _fuse_for_tensorrt_8(job: Job) -> None:
    if _takes_stand_ins(job):
        _keep_marks(job)
        fuse_layouts(job.editor)
        set_pins(job.editor, fuse_norms(job.editor))


def _lower(job: Job) -> None:
    editor = job.editor
    scopes = {plugin.scope for plugin in plugins(editor) if is_pinned(plugin.node)}
    lowering.lower_plugins(editor)
    set_pins(editor, [node for node in editor.graph.nodes if _is_within(node.name, scopes)])


def _is_within(name: str, scopes: set[str]) -> bool:
    return any(name[:end] in scopes for end, letter in enumerate(name) if letter == "/")


def _measure(job: Job) -> None:
    _keep_marks(job)
    # An invented shape repeats the given values, so it would measure nothing new.
    pin_fp32(job.editor, job.examples or (job.tried if job.task is Task.REWRITE else ()))


def _speed_up(job: Job) -> None:
    if _takes_stand_ins(job):
        fuse_upsampling(job.editor)
    if _is_for_tensorrt_8(job):
        speed_up(job.editor)
    if _takes_stand_ins(job):
        fuse_dense_attention(job.editor)


def _retype(job: Job) -> None:
    (float_conversion.halve if job.fp16 else float_conversion.widen_pinned)(job.editor)


def _mark_constants(job: Job) -> None:
    pin_constants(job.editor)


def _add_fences(job: Job) -> None:
    if _takes_stand_ins(job):
        add_fences(job.editor)


def _remove_fences(job: Job) -> None:
    remove_fences(job.editor)


def _during(*tasks: Task) -> Callable[[Job], bool]:
    return lambda job: job.task in tasks


def _is_for_tensorrt_8(job: Job) -> bool:
    return job.target is not None and targets.named(job.target).version < (10,)


def _may_be_tensorrt_8(job: Job) -> bool:
    return _is_for_tensorrt_8(job) if job.target else job.task is Task.REWRITE


_PREPARING, _REWRITING, _LOWERING = map(_during, Task)
_BUILDING = _during(Task.PREPARE, Task.REWRITE)
_FOLDED, _MARKED, _NOTHING = State.FOLDED, State.MARKED, State.NOTHING

_FOLD = Pass(_fold, leaves=_FOLDED)
_NARROW = Pass(_narrow, leaves=State.NARROWED)
_PROBE = Pass(_probe, needs=_FOLDED, leaves=State.PROBED, spoils=_NOTHING)
_FUSE = Pass(_fuse, needs=State.PROBED, spoils=_FOLDED | _MARKED | State.PROBED)
_RESTATE = Pass(_restate, needs=State.NARROWED | _FOLDED, leaves=State.RESTATED)
_READABLE = Pass(_restate, leaves=State.RESTATED)
_FIT = Pass(_fit, needs=State.RESTATED | _FOLDED, leaves=State.FITTED)

#: The driver puts these in wherever a pass needs what they leave.
UPKEEP = (_FOLD, Pass(_mark, needs=_FOLDED, leaves=_MARKED, spoils=_NOTHING))
PASSES = (
    Pass(_remove_fences, when=_during(Task.REWRITE, Task.LOWER)),
    replace(_NARROW, when=_BUILDING),
    Pass(_convert_foreign, needs=State.NARROWED, when=_REWRITING),
    Pass(_normalise_quantizers, needs=_FOLDED, spoils=_MARKED, when=_BUILDING),
    replace(_PROBE, when=_BUILDING),
    Pass(_convert_grid_samples, needs=State.PROBED | _FOLDED, when=_REWRITING),
    replace(_FUSE, when=_BUILDING),
    Pass(_join_assignments, needs=_FOLDED, spoils=_MARKED, when=_BUILDING),
    Pass(_infer_again, needs=_FOLDED, when=_PREPARING),
    Pass(_pick_rows_first, needs=_FOLDED, spoils=_MARKED, when=_BUILDING),
    replace(_RESTATE, when=_PREPARING),
    replace(_READABLE, when=_LOWERING),
    replace(_FIT, when=_during(Task.PREPARE, Task.LOWER)),
    Pass(_fit_oldest, needs=_FOLDED, leaves=State.FITTED, when=_REWRITING),
    Pass(_name_plugins, spoils=_NOTHING, when=_REWRITING),
    Pass(
        _fuse_for_tensorrt_8,
        needs=State.FITTED | _FOLDED,
        when=lambda job: _BUILDING(job) and _may_be_tensorrt_8(job),
    ),
    Pass(_lower, needs=State.FITTED, when=_LOWERING),
    Pass(_measure, needs=State.FITTED | _FOLDED, leaves=State.MEASURED | _MARKED, spoils=_NOTHING),
    Pass(_speed_up, needs=State.MEASURED | _MARKED, when=_may_be_tensorrt_8),
    Pass(_retype, needs=State.MEASURED | _FOLDED | _MARKED, leaves=State.TYPED),
    Pass(_mark_constants, needs=State.TYPED | _FOLDED | _MARKED),
    Pass(_add_fences, needs=State.TYPED, when=_may_be_tensorrt_8),
)


def run_passes(job: Job, passes: Iterable[Pass[Job]] = PASSES) -> onnx.ModelProto:
    with manager.uncollected():
        manager.run(job, passes, UPKEEP)
        return job.editor.close()


def prepare(
    model: onnx.ModelProto,
    target: str,
    fp16: bool = False,
    inputs: Sequence[Example] | None = None,
) -> onnx.ModelProto:
    """Make an exported graph ready for the target: fold, fuse, fit, mark, and halve if asked.

    `inputs` give the shapes at which fusions are confirmed, and the values that marks go by.
    """
    targets.named(target)
    return run_passes(Job(Task.PREPARE, Editor(model), target, fp16, inputs or ()))


def refit(editor: Editor, target: str | None, fp16: bool) -> onnx.ModelProto:
    """Finish a prepared graph again, after nodes were added with their marks."""
    passes = [_NARROW, _RESTATE, _FIT, Pass(_retype), _FOLD, Pass(_mark_constants)]
    return run_passes(Job(Task.PREPARE, editor, target, fp16), passes)


def lower_model(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with standard ONNX in place of its plugin nodes."""
    return run_passes(Job(Task.LOWER, lowering.opened(model)))


def opened_foreign(model: onnx.ModelProto) -> Editor:
    """A model from elsewhere, at an opset in which its nodes can be converted."""
    samples = any(node.op_type in foreign_decompositions.SAMPLERS for node in model.graph.node)
    return Editor(raised(model, lowering.OPSET if samples else _OLDEST_OPSET))


def spelled_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself, or a copy with standard ONNX for the plugin nodes that are known here.

    Each node is written out by itself: nothing is folded, fused or fitted.
    """
    if not any(n.op_type in foreign.OPS or n.domain == nodes.DOMAIN for n in model.graph.node):
        return model
    job = Job(Task.REWRITE, opened_foreign(model))
    editor = lowering.opened(run_passes(job, [_NARROW, Pass(_convert_foreign)]))
    float_conversion.widen_all(editor)
    lowering.lower_plugins(editor)
    return editor.close()


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and static sizes, and remove what provably changes nothing."""
    return run_passes(Job(Task.PREPARE, Editor(model)), [_FOLD])


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    """An FP16 graph with the same input and output types, and the marked nodes in FP32."""
    job = Job(Task.PREPARE, Editor(model), fp16=True)
    return run_passes(job, [Pass(_mark), Pass(_retype), _FOLD])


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
    round_fp16(editor)
    lowering.lower_plugins(editor)
    lowered, arrays = editor.close(), weights.arrays(model)
    run = standard_runner(lowered)
    own = onnx.ModelProto()
    own.graph.input.extend(info for info in lowered.graph.input if info.name not in arrays)
    return lambda inputs: run({**typed_inputs(own, inputs), **arrays})
