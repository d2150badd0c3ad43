"""`quantize`, from one file to another."""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Mapping, Sequence

import onnx

from trt_deform.errors import ExportError, InputError, own_faults
from trt_deform.files import PathLike
from trt_deform.formats import detector, examples, images, preprocessing
from trt_deform.formats.shapes import ShapeLike, resolved
from trt_deform.operators.nodes import CHAIN
from trt_deform_export.graph import pipeline
from trt_deform_export.graph.importers import foreign
from trt_deform_export.graph.ir import metadata, offload, storage
from trt_deform_export.graph.ir.editor import Editor
from trt_deform_export.graph.passes import normalize_qdq
from trt_deform_export.graph.passes.constant_folding import fold
from trt_deform_export.graph.passes.opsets import raised
from trt_deform_export.graph.precision.float_conversion import in_fp32
from trt_deform_export.graph.validation.checking import is_fp16

from . import agreement, layers, records
from .agreement import Agreement
from .calibration import METHODS, corrected_biases, ranges
from .frames import Frames
from .placement import Placement
from .ranking import Ranking
from .samples import Calibration, Samples

#: The first with a scale for each channel.
_OPSET = 13
_LISTED = 5


@dataclass(frozen=True)
class QuantizeReport:
    """What `quantize` did; as a string, what it printed."""

    path: Path
    #: The layers that run in INT8, in the graph's order.
    quantized: list[str]
    #: The other layers, each with the reason why it does not.
    kept: dict[str, str]
    #: The error, in percent, that each layer that was tried causes by itself; the largest first.
    losses: dict[str, float]
    agreement: Agreement
    #: What `verify` will allow.
    tolerance: float
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.quantized) + len(self.kept)
        wrote = f"Wrote {self.path}: {len(self.quantized)} of {total} layers in INT8."
        lines = [*self.notes, wrote]
        for reason, count in Counter(self.kept.values()).items():
            names = [name for name, why in self.kept.items() if why == reason]
            shown = ", ".join(names[:2]) + ", ..." * (count > 2)
            lines.append(f"  {count} in floating point ({reason}): {shown}")
        lines.append("The layers that lose the most, each by itself:")
        for name, loss in islice(self.losses.items(), _LISTED):
            lines.append(f"  {loss:6.2f}%  {name}" + " (kept out)" * (name in self.kept))
        lines += [str(self.agreement), f"verify will allow an error of {self.tolerance:g}."]
        return "\n".join([*lines, *(f"Warning: {warning}" for warning in self.warnings)])


def quantize(
    src: PathLike,
    dst: PathLike,
    calibration: Calibration,
    *,
    exclude: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    linear: bool = False,
    max_drop: float | None = None,
    method: str = "percentile",
    fp16: bool = False,
    shapes: str | Mapping[str, ShapeLike] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool | None = None,
    progress: bool = True,
) -> QuantizeReport:
    """Write `src` to `dst` with Q/DQ nodes that make its convolutions INT8, and print a report.

    Args:
        src: an ONNX file in FP32 or FP16, as `export` or `rewrite` wrote it.
        dst: the ONNX file to write. Its examples for `verify` are written beside it.
        calibration: a folder or files of images or arrays; an array of inputs; arrays by name; or
            any iterable of arrays, or of arrays by name.
        exclude: layers to keep in floating point, by whole parts of their names, or with `*`.
        include: linear, thin or decoder layers to quantize all the same.
        linear: also quantize the linear layers and attention outside a decoder.
        max_drop: keep out the layers that lose the most until the report's drop is at most this.
            By default 1 point of a whole detector's mAP, or 5% of any other model's outputs.
        method: "percentile", which clips the rarest values, or "max".
        fp16: write the rest as an FP16 graph, for strongly typed TensorRT. An FP16 file stays so.
        shapes: what images are resized to; by default the first example's size.
        mean, std, bgr: how images become inputs, where that is not as the file records it.
        progress: show progress bars on stderr.

    Returns:
        The report: the layers that run in INT8, why the others do not, and the drop.

    Example:
        >>> report = quantize("model.onnx", "model.int8.onnx", "images/", max_drop=0.5)
        >>> print(len(report.quantized), report.agreement.drop)
    """
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}.", f"Use one of {', '.join(METHODS)}.")
    if max_drop is not None and not (isinstance(max_drop, (int, float)) and 0 < max_drop < 100):
        raise InputError(f"{max_drop!r} is no drop.", "Give percent, above 0 and below 100.")
    exclude, include = _patterns(exclude), _patterns(include)
    storage.check_destination(dst)
    with own_faults(f"Cannot quantize {os.fspath(src)}"), offload.enabled():
        with tempfile.TemporaryDirectory() as scratch:
            model, external = storage.read(src)
            fp16, model = fp16 or is_fp16(model), _in_floats(model, src)
            if has_chains := any(node.op_type == CHAIN for node in model.graph.node):
                model = pipeline.unchained(model)
            known, stale = examples.load_if_current(src)
            config = detector.read(Path(src))
            stated = preprocessing.settle(src, images.Preprocessing(), mean, std, bgr)
            if config and (shapes or stated != images.Preprocessing()):
                raise InputError(
                    f"{src} is a whole detector, which sizes and scales images itself.",
                    "Leave out the shapes, mean, std and channel order.",
                )
            example = known.cases[0].inputs if known else {}  # later cases may be synthetic
            recorded = metadata.recorded_preprocessing(model, src)
            recorded = recorded or preprocessing.shown_by(example.values())
            scaling = preprocessing.settle(src, recorded, mean, std, bgr)
            slots = storage.input_slots(model)
            sizes = {name: x.shape for name, x in example.items()}
            sizes.update(resolved(shapes, {name: slot.shape for name, slot in slots.items()}))
            samples = (
                Frames(model, config, Path(scratch), progress)
                if config
                else Samples(model, sizes, scaling, Path(scratch), progress)
            )
            samples.add(calibration)
            records.check(samples, example, scaling)
            warnings = records.doubts(samples)

            names, kept = layers.choose(e := Editor(model), exclude, include, linear)
            if not names:
                raise _nothing(src, kept)
            limits = ranges(model, Placement(e, names).measured, samples, method)
            shifted = corrected_biases(model, names, samples)
            losses = Ranking(model, names, limits, shifted).losses(samples)
            ranking = Ranking(model, list(losses), limits, shifted)
            compare = agreement.Comparison(model, samples, config)
            count, agreed = ranking.within(max_drop, compare)
            kept.update(dict.fromkeys(ranking.names[:count], "loses too much"))
            result = ranking.without(count, known.target if known else None)
            result = pipeline.rechained(result, fp16) if has_chains else result
            result = pipeline.to_fp16(result) if fp16 else result
            metadata.record_preprocessing(result, scaling if samples.scales_images else None)
            real = [samples[place] for place in compare.richest(records.SAVED)]
            inputs = records.inputs_to_save(real, known, config)
            record, unsteady = records.checked(result, inputs, known)
        storage.save_with_examples(result, dst, record, external)
    quantized = [name for name in names if name not in kept]
    notes = [stale] * bool(stale) + samples.notes
    report = QuantizeReport(
        Path(dst), quantized, kept, losses, agreed, record.tolerance, notes, warnings + unsteady
    )
    print(report)
    return report


def _patterns(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def _in_floats(model: onnx.ModelProto, path: PathLike) -> onnx.ModelProto:
    """The model in FP32, with every weight a constant."""
    if normalize_qdq.is_quantized(model):
        raise InputError(
            f"{path} has Q/DQ nodes already.",
            "Quantize the file in floating point that it was made from. If its quantization is "
            "symmetric, you can also rewrite and build it as it is.",
        )
    if others := {node.op_type for node in model.graph.node} & foreign.OPS:
        raise ExportError(
            f"{path} has other projects' nodes: {', '.join(sorted(others))}.",
            "Run trt-deform rewrite on it first.",
        )
    e = Editor(in_fp32(raised(model, _OPSET)))
    fold(e)
    layers.lower_upsampling(e)
    layers.fold_upsampling_norms(e)
    return e.close()


def _nothing(path: PathLike, kept: Mapping[str, str]) -> ExportError:
    reasons = ", ".join(f"{count} ({why})" for why, count in Counter(kept.values()).items())
    remedies = (remedy for why, remedy in layers.REMEDIES.items() if why in kept.values())
    return ExportError(
        f"{path} has no layer to quantize." + f" These stay as they are: {reasons}." * bool(kept),
        next(remedies, "Build it in FP16."),
    )
