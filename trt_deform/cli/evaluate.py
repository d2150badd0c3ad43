"""`trt-deform eval`: what a detector is measured against, and the table of the result."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Callable, Mapping

from trt_deform.detection import evaluation, finding, labels, pairing, yolo_sets
from trt_deform.detection.detector import Detector, shown_threshold
from trt_deform.detection.evaluation import Report
from trt_deform.detection.finding import Saved
from trt_deform.errors import InputError
from trt_deform.formats import class_names, coco, destinations, engine_file, feeds, images

from .run_files import skip

#: Published figures of mAP count the scores down to this, or lower.
_LOW_SCORE = 0.05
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
    """`reference` is labels, detections or a model; by default an engine's ONNX file.

    `model` may be saved detections too, and `folder` a data.yaml, which names its own images.
    """
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"{threshold} is not a threshold.", "Give a score from 0 to 1.")
    is_described = yolo_sets.is_config(folder)
    if is_described and reference:
        raise InputError(
            f"{folder} names both images and labels, and {reference} follows it.",
            "Name the folder of the images first, or the data.yaml alone.",
        )
    reference = folder if is_described else reference or _source_of(model)
    is_saved = model.suffix.lower() == ".json"
    with nullcontext(Saved(model)) if is_saved else load(model) as detector:
        if classes:
            detector.classes = _class_names(classes, detector)
        if _is_model(reference):
            paths, pages = _pages(folder)
            with load(reference) as other:
                if classes and len(other.classes) in (0, len(detector.classes)):
                    other.classes = detector.classes
                given = labels.Labelled(paths, finding.detect(other, paths, pages))
        else:
            given = labels.read(reference, None if is_described else folder, detector.classes)
        if given.dataset.detections:
            least = _compared_from(detector, given.dataset, reference, threshold)
            return evaluation.agreement(detector, given.paths, given.dataset, least)
        if threshold is not None:
            raise InputError(
                "--threshold is for comparing two models; mAP counts every score.", "Leave it out."
            )
        return evaluation.accuracy(detector, given)


def _is_model(path: Path) -> bool:
    named = destinations.ONNX.is_named(path) or destinations.ENGINE.is_named(path)
    return not path.is_dir() and (named or engine_file.record_path(path).is_file())


def _source_of(model: Path) -> Path:
    record = None if destinations.ONNX.is_named(model) else engine_file.read_record(model)
    source = model.resolve().parent / record.onnx if record else None
    remedy = "After the images, name their labels, or another engine or ONNX file."
    if source is None or not source.is_file():
        raise InputError(f"There is nothing to measure {model} against.", remedy)
    if stale := engine_file.staleness(record, source):
        raise InputError(stale, remedy)
    return source


def _pages(folder: Path) -> tuple[list[Path], list[coco.Picture]]:
    """Every page of each image in the folder."""
    files, others = feeds.expand(folder, images.is_image, "image")
    for path in others:
        skip(path, "it is not an image")
    pages = [(path, page) for path in files for page in range(images.page_count(path))]
    return [path for path, _ in pages], [coco.Picture(str(path), frame=n) for path, n in pages]


def _compared_from(
    detector: Detector | Saved, listed: coco.Dataset, reference: Path, given: float | None
) -> float:
    """The least score to compare. Below the reference's own, every box would count as extra."""
    if given is None:
        # A file of version 1 does not record it, and is known to be whole from its lowest score.
        scores = (box.score or 0 for picture in listed.pictures for box in picture.boxes)
        whole_from = min(scores, default=0) if listed.threshold is None else listed.threshold
        return max(shown_threshold(detector.description), whole_from, detector.least_score)
    if given < (listed.threshold or 0):
        raise InputError(
            f"{reference} leaves out boxes that score below {listed.threshold:g}, so it cannot be "
            f"compared from {given:g}.",
            "Leave --threshold out, or make the reference with a lower one.",
        )
    return given


def _class_names(given: str, detector: Detector | Saved) -> tuple[str, ...]:
    names = tuple(class_names.read(given, len(detector.classes) or None))
    if detector.classes and len(names) != len(detector.classes):
        raise InputError(
            f"--classes has {len(names)} names: {pairing.some(names)}. {detector.path} has "
            f"{len(detector.classes)} classes: {pairing.some(detector.classes)}.",
            "Give one name for each label, in order.",
        )
    return names


def _rows(report: Report, counted: str) -> list[str]:
    rows = {name: row for name, row in report.classes.items() if row["boxes"]}
    total = sum(row["boxes"] or 0 for row in rows.values())
    width = max(map(len, [*rows, "class"]))

    def line(name: str, row: Mapping[str, float | None]) -> str:
        cells = ("-" if (x := row[key]) is None else f"{100 * x:.1f}" for key in _COLUMNS)
        return f"{name:<{width}}{row['boxes']:>8}" + "".join(f"{cell:>8}" for cell in cells)

    return [
        f"{'class':<{width}}" + "".join(f"{title:>8}" for title in (counted, *_COLUMNS.values())),
        *(line(*item) for item in rows.items()),
        line("all", {"boxes": total, **report.figures}),
    ]


def table(report: Report) -> str:
    lines = _rows(report, "boxes")
    for name, part in report.parts.items():
        lines += ["", *_rows(part, "masks" if name == "masks" else "poses")]
    lines += [f"In percent, on {report.images} image{'s' * (report.images != 1)}.", *report.notes]
    if report.unmatched:
        lines.append(f"Left out, as the model has no such class: {', '.join(report.unmatched)}.")
    if report.least_score > _LOW_SCORE:
        lines.append(
            f"The model leaves out scores up to {report.least_score:g}. With a lower --threshold "
            "for `export` or `run`, it would have a higher mAP."
        )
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
