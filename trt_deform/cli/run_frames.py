"""`trt-deform run` on a whole detector: images and videos to printed, saved and drawn boxes."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Sequence

import numpy as np

from trt_deform.detection import drawing
from trt_deform.detection.detector import Detections, Detector
from trt_deform.errors import InputError
from trt_deform.formats import arrays, coco, destinations, detector, feeds, images, videos
from trt_deform.formats.destinations import IMAGE, VIDEO

from .run_files import skip

_KINDS = "image, video or .npy frame"
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")


def wants_tensors(arguments: Sequence[str], output: Path | None) -> bool:
    """Whether the command is spelled as for any other engine, and so is run as one."""
    if output and output.suffix.lower() in arrays.SUFFIXES:
        return True
    named = f"{detector.INPUT}="
    return any(word.startswith(named) or word.lower().endswith(".npz") for word in arguments)


def run(model: Detector, arguments: Sequence[str], output: Path | None, json: str | None) -> None:
    """`json` is a file for the detections, or "-" for stdout."""
    if not arguments:
        raise InputError("There is nothing to run on.", f"Name a folder, or an {_KINDS}.")
    given = list(map(Path, arguments))
    listings = [feeds.expand(path, _is_frames, _KINDS) for path in given]
    paths = [path for found, _ in listings for path in found]
    drawn, reports = _destinations(paths, output)
    reports += [Path(json)] if json and json != "-" else []
    _check(paths, drawn, reports)
    for path in (path for _, others in listings for path in others):
        skip(path, f"it is not an {_KINDS}")
    job = _Job(model, quiet=json == "-", keep=bool(reports or json))
    done = 0
    for path, target in zip(paths, drawn):
        try:
            source = videos.Video(path) if VIDEO.is_named(path) else _frame(path, model)
        except InputError as error:
            if path in given:
                raise
            skip(path, error.cause.rstrip("."))
            continue
        if isinstance(source, videos.Video):
            job.video(path, source, target)
        else:
            job.image(path, source, target, first=not done)
        done += 1
    if not done:
        raise InputError("None of the files can be read.", f"Name an {_KINDS}.")
    for report in reports:
        coco.write_detections(report, job.pictures, model.classes)
        job.say(f"Wrote {report}")
    if json == "-":
        print(coco.detections_text(job.pictures, model.classes))


class _Job:
    """Frames here are RGB."""

    def __init__(self, model: Detector, quiet: bool, keep: bool) -> None:
        self._model, self._quiet, self._keep = model, quiet, keep
        self.pictures: list[coco.Picture] = []

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text)

    def _detect(self, path: Path, frame: np.ndarray, number: int | None = None) -> Detections:
        model = self._model
        found = model(model.ordered(frame))
        title = path if number is None else f"{path}, frame {number}"
        self.say(f"{title}: {len(found) or 'none'} with a score of {model.threshold:g} or more")
        width = max(map(len, found.names), default=0)
        for name, score, (x1, y1, x2, y2) in zip(found.names, found.scores, found.boxes):
            self.say(
                f"  {name:<{width}}  {score:.3f}  ({x1:.1f}, {y1:.1f}) to ({x2:.1f}, {y2:.1f})"
            )
        if self._keep:
            boxes = coco.boxes_of(found.boxes.tolist(), found.scores.tolist(), found.names)
            size = frame.shape[0], frame.shape[1]
            self.pictures.append(coco.Picture(str(path), size, boxes, number))
        return found

    def image(self, path: Path, frame: np.ndarray, target: Path | None, first: bool) -> None:
        found = self._detect(path, frame)
        if target:
            drawing.save(target, drawing.draw(frame, found), tidy=first)
            self.say(f"  drawn in {target}")

    def video(self, path: Path, video: videos.Video, target: Path | None) -> None:
        count = 0
        with videos.writing(target, video.rate) if target else nullcontext() as add:
            for frame in video:
                found = self._detect(path, frame, count)
                count += 1
                if add:
                    add(drawing.draw(frame, found))
        if count < video.length - 1:  # some containers' lengths are rounded
            print(f"Only {count} of {path}'s {video.length} frames can be read.", file=sys.stderr)
        if target:
            self.say(f"  drawn in {target}")


def _is_frames(path: Path) -> bool:
    return IMAGE.is_named(path) or VIDEO.is_named(path) or path.suffix.lower() == ".npy"


def _frame(path: Path, model: Detector) -> np.ndarray:
    if path.suffix.lower() != ".npy":
        return images.frame(path)
    array = next(iter(arrays.load_arrays(path).values()))
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}, which is not a frame.",
            "Save uint8 of height x width x 3.",
        )
    return model.ordered(array)


def _destinations(
    paths: Sequence[Path], output: Path | None
) -> tuple[list[Path | None], list[Path]]:
    """Where each input is drawn, and where the detections go."""
    if output is None:
        return [None] * len(paths), []
    if not output.is_dir():
        if destinations.DETECTIONS.is_named(output):
            return [None] * len(paths), [output]
        if IMAGE.is_named(output) or VIDEO.is_named(output):
            if len(paths) > 1:
                raise InputError(f"Several files cannot be drawn in {output}.", "Give -o a folder.")
            suffixes = tuple(videos.CODECS) if VIDEO.is_named(paths[0]) else images.SUFFIXES
            if output.suffix.lower() not in suffixes:
                raise InputError(
                    f"{paths[0]} cannot be drawn in {output}.",
                    f"End its name with one of {', '.join(suffixes)}.",
                )
            return [output], []
    return [output / _drawn_name(path) for path in paths], [output / "detections.json"]


def _drawn_name(path: Path) -> str:
    kept, other = (videos.CODECS, ".mp4") if VIDEO.is_named(path) else (_KEPT_SUFFIXES, ".png")
    return path.name if path.suffix.lower() in kept else path.name + other


def _check(paths: Sequence[Path], drawn: Sequence[Path | None], reports: Sequence[Path]) -> None:
    targets = list(filter(None, drawn))
    taken = {path.resolve() for path in paths}
    for target in targets:
        if target.resolve() in taken:
            raise InputError(
                f"Drawing in {target} would overwrite an input, or another input's picture.",
                "Name another output, and give the inputs distinct file names.",
            )
        taken.add(target.resolve())
        destinations.check(target, VIDEO if VIDEO.is_named(target) else IMAGE)
    for report in reports:
        destinations.check(report, destinations.DETECTIONS)
