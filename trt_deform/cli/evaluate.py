"""`trt-deform eval`: what a detector is measured against, and the table of the result."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Mapping

from trt_deform.detection import evaluation, pairing
from trt_deform.detection.detector import Detector, shown_threshold
from trt_deform.detection.evaluation import Report
from trt_deform.errors import InputError
from trt_deform.formats import coco, destinations, engine_file, feeds

from .run_files import skip

_COLUMNS = {
    "map": "mAP",
    "map50": "mAP50",
    "map75": "mAP75",
    "map_small": "small",
    "map_medium": "medium",
    "map_large": "large",
    "recall": "recall",
}


def measure(
    load: Callable[[Path], Detector],
    model: Path,
    folder: Path,
    reference: Path | None,
    threshold: float | None,
    classes: str | None,
) -> Report:
    """`reference` is annotations, detections or a model; by default an engine's ONNX file."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"{threshold} is not a threshold.", "Give a score from 0 to 1.")
    reference = reference or _source_of(model)
    with load(model) as detector:
        if classes:
            detector.classes = _class_names(classes, detector)
        if _is_model(reference):
            paths, others = feeds.expand(folder, destinations.IMAGE.is_named, "image")
            for path in others:
                skip(path, "it is not an image")
            with load(reference) as other:
                if classes and len(other.classes) in (0, len(detector.classes)):
                    other.classes = detector.classes
                listed = evaluation.detect(other, paths)
        else:
            listed = coco.read(reference)
            paths = pairing.locate(listed.pictures, folder)
        if listed.detections:
            least = shown_threshold(detector.description) if threshold is None else threshold
            return evaluation.agreement(detector, paths, listed, least)
        if threshold is not None:
            raise InputError(
                "--threshold is for comparing two models; mAP counts every score.", "Leave it out."
            )
        return evaluation.accuracy(detector, paths, listed)


def _is_model(path: Path) -> bool:
    named = destinations.ONNX.is_named(path) or destinations.ENGINE.is_named(path)
    return named or engine_file.record_path(path).is_file()


def _source_of(model: Path) -> Path:
    record = None if destinations.ONNX.is_named(model) else engine_file.read_record(model)
    source = model.resolve().parent / record.onnx if record else None
    remedy = "After the images, name a COCO annotation file, or another engine or ONNX file."
    if source is None or not source.is_file():
        raise InputError(f"There is nothing to measure {model} against.", remedy)
    if stale := engine_file.staleness(record, source):
        raise InputError(stale, remedy)
    return source


def _class_names(text: str, detector: Detector) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    if detector.classes and len(names) != len(detector.classes):
        raise InputError(
            f"--classes has {len(names)} names, and {detector.path} has {len(detector.classes)} "
            f"classes: {pairing.some(detector.classes)}.",
            "Give one name for each label, in order, with commas between.",
        )
    return names


def table(report: Report) -> str:
    rows = {name: row for name, row in report.classes.items() if row["boxes"]}
    total = sum(row["boxes"] or 0 for row in rows.values())
    width = max(map(len, [*rows, "class"]))

    def line(name: str, row: Mapping[str, float | None]) -> str:
        cells = ("-" if (x := row[key]) is None else f"{100 * x:.1f}" for key in _COLUMNS)
        return f"{name:<{width}}{row['boxes']:>8}" + "".join(f"{cell:>8}" for cell in cells)

    lines = [
        f"{'class':<{width}}" + "".join(f"{title:>8}" for title in ("boxes", *_COLUMNS.values())),
        *(line(*item) for item in rows.items()),
        line("all", {"boxes": total, **report.figures}),
        f"In percent, on {report.images} image{'s' * (report.images != 1)}.",
    ]
    if report.unmatched:
        lines.append(f"Left out, as the model has no such class: {', '.join(report.unmatched)}.")
    if agreed := report.agreement:
        lines.append(
            f"This is agreement, not accuracy: the truth is the reference's {agreed['boxes']} "
            f"boxes that score {agreed['threshold']:g} or more.\n"
            f"The model finds {agreed['matched']} of them, and {agreed['extra']} others."
        )
        if agreed["matched"]:
            lines.append(
                f"Their mean IoU is {agreed['mean_iou']:.4f}. Scores change by "
                f"{agreed['mean_score_change']:.4f} on average, and "
                f"{agreed['max_score_change']:.4f} at most."
            )
    return "\n".join(lines)
