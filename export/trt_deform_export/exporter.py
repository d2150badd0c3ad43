"""`export`: from an unedited PyTorch model to a checked ONNX file with plugin nodes."""

from __future__ import annotations

import copy
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Iterator, Sequence

import torch
from torch import nn

from trt_deform.errors import ExportError, InputError, own_faults, raise_if_exhausted
from trt_deform.files import PathLike
from trt_deform.formats.detector import Description
from trt_deform.formats.images import Preprocessing
from trt_deform.operators.nodes import DEFORMABLE

from . import models
from .graph.compat import targets
from .graph.detector.settings import Request, Settings
from .graph.detector.source import MASK
from .graph.ir import offload, storage
from .graph.ir.metadata import record_preprocessing
from .graph.validation import checking
from .patching import fake_quantize, swap
from .tracing import blame, detector_examples
from .tracing.conversion import Conversion
from .tracing.declared_sizes import MultipleOf, Narrowing, SizeRange
from .tracing.dynamic_axes import DynamicAxes
from .tracing.faults import Accept
from .tracing.flat_model import ExampleInputs, FlatModel
from .tracing.observer import ModelFailure
from .tracing.references import References
from .tracing.torch_export import EXPORTERS
from .tracing.torchscript import unscripted

# Patches and torch's exporters are global to the process.
_ONE_AT_A_TIME = threading.RLock()
_NO_PLUGIN = (
    "No deformable layer was found. If the model has one, "
    "give trt_deform_export.register a replacement for it."
)


@dataclass(frozen=True)
class ExportReport:
    """What an export did; as a string, what it printed."""

    path: Path
    target: str
    exporter: str
    #: For each function or class that was replaced, the layers that called it.
    replaced: dict[str, list[str]]
    #: The number of plugin nodes of each kind.
    nodes: dict[str, int]
    #: The largest relative error against PyTorch at each shape that was saved.
    errors: dict[str, float]
    #: What may be wrong at other inputs, or makes the check say little.
    warnings: list[str] = field(default_factory=list)
    #: The preprocessing, head and classes of a whole detector.
    detector: Description | None = None
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Exported {self.path} for {self.target}, with the {self.exporter} exporter."]
        for name, layers in self.replaced.items():
            lines += [f"Replaced {name} in:", *(f"  {layer}" for layer in layers)]
        counts = ", ".join(f"{count} {op}" for op, count in self.nodes.items())
        lines.append(f"Plugin nodes: {counts or 'none'}.")
        lines += self.notes
        lines += [
            f"Checked against PyTorch at {shapes}: relative error {error:.1e}."
            for shapes, error in self.errors.items()
        ]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def export(
    model: nn.Module | object,
    example_inputs: ExampleInputs,
    path: PathLike,
    target: str = "jetpack5",
    fp16: bool = False,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    *,
    second_inputs: ExampleInputs | None = None,
    exporter: str | None = None,
    examples: Sequence[ExampleInputs] | None = None,
    strict: bool = False,
    detector: Request | Settings = None,
    preprocessing: Preprocessing | None = None,
    multiple_of: MultipleOf = None,
    size_range: SizeRange = None,
    accept: Accept = None,
) -> ExportReport:
    """Write `model` to `path` with a plugin node for each deformable layer, and print a report.

    Nothing is written unless the graph computes what PyTorch does. The model is left as it was.

    Args:
        model: a module; or an object that holds one, of a framework in docs/models.md.
        example_inputs: a tensor, a tuple of the model's arguments, or a dict of them by name.
        path: the ONNX file. The examples that `verify` needs are saved beside it.
        target: jetpack4, jetpack5 (also JetPack 6.0), jetpack6 or jetpack7.
        fp16: write an FP16 graph, as strongly typed builds by other tools need.
        input_names: one for each input tensor; by default the names of forward's parameters.
        output_names: one for each output tensor, or the keys to keep of a dict of outputs.
        dynamic_axes: such as {"x": {0: "batch"}} or {"x": [0, 2, 3]}.
        second_inputs: arguments of another shape to check dynamic axes with. By default they
            are made by enlarging the example.
        exporter: "tracing" or "dynamo"; by default the first that gives a correct graph.
        examples: further inputs in the form of `example_inputs`, to check and to save for verify.
        strict: raise ExportError, and write nothing, if there is a warning.
        detector: write a whole detector, from a frame to boxes: True, the name of its head, or a
            dict of the settings in docs/detection.md.
        preprocessing: how the network's images are normalised, for the file to record.
        multiple_of: what the dynamic sizes are multiples of: 32 for every axis but the first, or
            {"x": {2: 32}}. The file records it, and the runner refuses other shapes.
        size_range: likewise their least and greatest: (64, 2048), or {"x": {0: (1, 8)}}.
        accept: lines with baked-in values, as "net.py:12", whose result your inputs never change.

    Returns:
        The report, with the replaced calls, the plugin nodes and the errors against PyTorch.

    Example:
        >>> export(model, torch.rand(1, 3, 512, 512), "model.onnx", dynamic_axes={"x": [0]})
    """
    targets.named(target)
    if exporter not in (None, *EXPORTERS):
        raise InputError(f"Unknown exporter {exporter!r}.", f"Use {' or '.join(EXPORTERS)}.")
    if examples is not None and not isinstance(examples, (list, tuple)):
        raise InputError(
            f"examples must be a list of example inputs, got {type(examples).__name__}.",
            "Pass examples=[inputs, ...], each in the form of example_inputs.",
        )
    storage.check_destination(path)
    with own_faults("Cannot export the model"), offload.enabled():
        plan = chosen = None
        if detector not in (None, False):
            dynamic = detector_examples.has_dynamic_batch(dynamic_axes, second_inputs)
            chosen = detector_examples.settings_of(model, detector)
        with _ONE_AT_A_TIME, _for_inference(models.network(model, bool(chosen))) as module:
            if chosen:
                given = [example_inputs, *(examples or ())]
                plan, (example_inputs, *examples) = detector_examples.planned(
                    chosen, module, given, dynamic
                )
                if input_names and plan.config.pixel_mask:
                    input_names = [*input_names[:1], MASK]
            module = models.wrapped(module, example_inputs)
            flat = FlatModel(module, example_inputs, input_names, output_names)
            if plan and dynamic and dynamic_axes:  # a pixel mask has the images' batch
                dynamic_axes = {**dynamic_axes, **dict.fromkeys(flat.input_names, (0,))}
            exporters = [exporter] if exporter else EXPORTERS
            narrowed = Narrowing(multiple_of, size_range)
            try:
                references = References(flat, examples or (), dynamic_axes, second_inputs, narrowed)
            except ExportError as error:
                blame.raise_if_ours(error)
                if isinstance(error, ModelFailure) and (advice := flat.call.for_failure(error)):
                    raise advice from error.__cause__
                raise
            if plan:
                detector_examples.decide(plan, references)
            result = Conversion(references, fp16, exporters, accept).convert(target)
        plugins = Counter(n.op_type for n in result.model.graph.node if n.op_type in DEFORMABLE)
        warnings = result.warnings + references.warnings() + ([] if plugins else [_NO_PLUGIN])
        whole = None
        if plan:
            whole = plan.finish(result.model, target, fp16)
            warnings = whole.with_warnings(warnings)
        if strict and warnings:
            raise ExportError(
                "With strict set, these warnings are errors:\n  " + "\n  ".join(warnings),
                "Change what they name, or export without strict.",
            )

        if whole:
            storage.save_with_examples(whole.model, path, whole.examples)
        else:
            record_preprocessing(result.model, preprocessing)
            record = checking.examples_for(result.verdicts, target)
            storage.save_with_examples(result.model, path, record)
    errors: dict[str, float] = {}
    for verdict in result.verdicts:
        shapes = checking.describe(verdict.case)
        errors[shapes] = max(verdict.error, errors.get(shapes, 0))
    report = ExportReport(
        Path(path), target, result.exporter, references.replaced, dict(plugins), errors, warnings
    )
    if whole:
        errors.update(whole.errors)
        report = replace(report, detector=whole.description, notes=whole.notes)
    report = replace(report, notes=[*report.notes, *result.notes])
    print(report)
    return report


@contextmanager
def _for_inference(model: nn.Module) -> Iterator[nn.Module]:
    """The model in evaluation mode; a copy, if it is not FP32 on the CPU."""
    model = detector_examples.unwrapped(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module, got {type(model).__name__}.")
    if any(
        tensor.device.type != "cpu" or (tensor.is_floating_point() and tensor.dtype != torch.float)
        for tensor in chain(model.parameters(), model.buffers())
    ):
        with _blamed_on_model("be copied to the CPU in FP32", "Pass model.cpu().float()."):
            model = copy.deepcopy(model).cpu().float()
    with ExitStack() as stack:
        model = stack.enter_context(unscripted(model))
        stack.enter_context(swap.attributes_kept(model))
        stack.enter_context(swap.applied(models.export_patches(model)))
        with _blamed_on_model("be put in evaluation mode", "Make model.eval() work."):
            model.eval()
        fake_quantize.disable_observers(model)
        yield model


@contextmanager
def _blamed_on_model(action: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the user's code
        raise_if_exhausted(error)
        cause = f"The model cannot {action}: {type(error).__name__}: {error}"
        raise ExportError(cause, remedy) from error
