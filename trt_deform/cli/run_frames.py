"""`trt-deform run` on a whole detector: images and videos to printed, saved and drawn boxes."""

from __future__ import annotations

import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Iterable, Iterator, NamedTuple, Sequence, TypeVar

import numpy as np

from trt_deform.detection import drawing
from trt_deform.detection.detector import Detections, Detector
from trt_deform.errors import InputError, SetupError
from trt_deform.formats import arrays, coco, destinations, detector, feeds, images, videos
from trt_deform.formats.destinations import IMAGE, VIDEO

from .run_files import skip, title

_KINDS = "image, video or .npy frame"
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")
_Frame = TypeVar("_Frame")


class _Input(NamedTuple):
    path: Path
    #: None for a video.
    pages: int | None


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
    inputs = [found for path in given for found in _inputs(path)]
    drawn, reports = _destinations(inputs, output)
    reports += [Path(json)] if json and json != "-" else []
    _check(inputs, drawn, reports)
    job = _Job(model, quiet=json == "-", keep=bool(reports or json))
    for source, target in zip(inputs, drawn):
        before = job.frames
        try:
            job.run(source, target)
        except _UnreadableError as error:
            if job.frames > before or (source.path in given and before):
                job.unfinished.append(error.cause)  # what is done so far is still saved
            elif source.path in given:
                raise
            else:
                skip(source.path, error.cause.rstrip("."))
    if not job.frames:
        raise InputError("None of the files can be read.", f"Name an {_KINDS}.")
    found = coco.Dataset(job.pictures, list(model.classes), True, model.least_score)
    for report in reports:
        coco.write_detections(report, found)
        job.say(f"Wrote {report}")
    if json == "-":
        print(coco.detections_text(found))
    if job.unfinished:
        raise InputError(
            " ".join(job.unfinished), "The results are of what could be read. Copy the file again."
        )


class _UnreadableError(InputError):
    """The fault is an input's, so the other inputs can still be run."""


def _reading(frames: Iterable[_Frame]) -> Iterator[_Frame]:
    try:
        yield from frames
    except InputError as error:
        raise _UnreadableError(error.cause, error.remedy) from error


class _Job:
    """Frames here are RGB."""

    def __init__(self, model: Detector, quiet: bool, keep: bool) -> None:
        self._model, self._quiet, self._keep = model, quiet, keep
        self.frames = 0
        self.pictures: list[coco.Picture] = []
        #: A sentence for each input that could not be read to its end.
        self.unfinished: list[str] = []

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text)

    def run(self, source: _Input, target: Path | None) -> None:
        if source.pages is None:
            self._video(source.path, target)
        else:
            self._image(source.path, source.pages > 1, target)
        if target:
            self.say(f"  drawn in {target}")

    def _detect(self, picture: coco.Picture, frame: np.ndarray) -> Detections:
        model = self._model
        found = model(model.ordered(frame))
        name = title(Path(picture.file_name), picture.frame) + " (damaged)" * picture.damaged
        self.say(f"{name}: {len(found) or 'none'} with a score of {model.threshold:g} or more")
        width = max(map(len, found.names), default=0)
        for name, score, (x1, y1, x2, y2) in zip(found.names, found.scores, found.boxes):
            self.say(
                f"  {name:<{width}}  {score:.3f}  ({x1:.1f}, {y1:.1f}) to ({x2:.1f}, {y2:.1f})"
            )
        self.frames += 1
        if self._keep:
            picture.boxes = coco.boxes_of(found.boxes.tolist(), found.scores.tolist(), found.names)
            picture.size = frame.shape[0], frame.shape[1]
            self.pictures.append(picture)
        return found

    def _image(self, path: Path, several: bool, target: Path | None) -> None:
        pages = _array(path, self._model) if _is_array(path) else images.pages(path)
        with drawing.writing(target, tidy=not self.frames) if target else nullcontext() as add:
            for number, (frame, duration) in enumerate(_reading(pages)):
                picture = coco.Picture(str(path), frame=number if several else None)
                found = self._detect(picture, frame)
                if add:
                    add(drawing.draw(frame, found), duration)

    def _video(self, path: Path, target: Path | None) -> None:
        damaged, add = 0, None
        with videos.Video(path) as video, ExitStack() as stack:
            if video.streams > 1:
                print(f"{path} has {video.streams} videos; the largest is run.", file=sys.stderr)
            for pixels, number, time, is_damaged in _reading(video):
                picture = coco.Picture(str(path), frame=number, time=time, damaged=is_damaged)
                found = self._detect(picture, pixels)
                damaged += is_damaged
                if target:
                    add = add or stack.enter_context(
                        videos.writing(target, video.rate, aspect=video.aspect)
                    )
                    add(drawing.draw(pixels, found), time)
        if video.cut_short:
            self.unfinished.append(f"{path} is cut short after frame {number}, at {time:.2f} s.")
        elif video.faults:
            print(
                f"{path} is damaged: what cannot be decoded is left out, and {damaged} of the "
                "other frames are marked as damaged.",
                file=sys.stderr,
            )


def _inputs(given: Path) -> list[_Input]:
    """The file, or those in the folder that can be run. Each of the others is named."""
    paths, others = feeds.expand(given, lambda _: True, _KINDS)
    for path in others:
        skip(path, f"it is not an {_KINDS}")
    found = []
    for path in paths:
        try:
            found.append(_Input(path, _page_count(path)))
        except InputError as error:
            if path == given:
                raise
            named = images.format_of(path) or IMAGE.is_named(path) or VIDEO.is_named(path)
            skip(path, error.cause.rstrip(".") if named else f"it is not an {_KINDS}")
    if not found:
        raise InputError(f"The folder {given} has no {_KINDS} that can be read.")
    return found


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _page_count(path: Path) -> int | None:
    """None for a video. The contents decide; the name only says which failure to report."""
    if _is_array(path):
        return 1
    if images.is_readable(path):
        return images.page_count(path)
    try:
        videos.Video(path).close()
    except (InputError, SetupError) as error:
        if images.is_image(path):
            return images.page_count(path)
        if isinstance(error, InputError) or VIDEO.is_named(path):
            raise
        raise InputError(
            f"Cannot read {path} as an image or a video. {error.cause}", error.remedy
        ) from error
    return None


def _array(path: Path, model: Detector) -> Iterator[tuple[np.ndarray, float]]:
    array = next(iter(arrays.load_arrays(path).values()))
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(
            f"{path} holds {array.dtype} of shape {array.shape}, which is not a frame.",
            "Save uint8 of height x width x 3.",
        )
    yield model.ordered(array), 0


def _destinations(
    inputs: Sequence[_Input], output: Path | None
) -> tuple[list[Path | None], list[Path]]:
    """Where each input is drawn, and where the detections go."""
    if output is None:
        return [None] * len(inputs), []
    if not output.is_dir():
        if destinations.DETECTIONS.is_named(output):
            return [None] * len(inputs), [output]
        is_named = IMAGE.is_named(output) or VIDEO.is_named(output) or images.format_of(output)
        if is_named or output.is_file():
            if len(inputs) > 1:
                raise InputError(f"Several files cannot be drawn in {output}.", "Give -o a folder.")
            if output.suffix.lower() not in (suffixes := _suffixes(inputs[0])):
                raise InputError(
                    f"{inputs[0].path} cannot be drawn in {output}.",
                    f"End its name with one of {', '.join(suffixes)}.",
                )
            return [output], []
    return [output / _drawn_name(source) for source in inputs], [output / "detections.json"]


def _suffixes(source: _Input) -> Sequence[str]:
    """The endings of the files that can hold an input's frames, the best first."""
    if source.pages is None:
        return tuple(videos.CODECS)
    if source.pages > 1:
        tiff = ".tif", ".tiff"
        return (".gif", *tiff) if source.path.suffix.lower() in (".gif", ".webp", ".png") else tiff
    return (
        ".png",
        ".jpg",
        ".jpeg",
        ".jfif",
        ".bmp",
        ".gif",
        ".pgm",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    )


def _drawn_name(source: _Input) -> str:
    suffixes, path = _suffixes(source), source.path
    kept = _KEPT_SUFFIXES if source.pages == 1 else suffixes
    return path.name if path.suffix.lower() in kept else path.name + suffixes[0]


def _check(inputs: Sequence[_Input], drawn: Sequence[Path | None], reports: Sequence[Path]) -> None:
    taken = {source.path.resolve() for source in inputs}
    for source, target in zip(inputs, drawn):
        if target is None:
            continue
        if target.resolve() in taken:
            raise InputError(
                f"Drawing in {target} would overwrite an input, or another input's picture.",
                "Name another output, and give the inputs distinct file names.",
            )
        taken.add(target.resolve())
        destinations.check(target, VIDEO if source.pages is None else IMAGE)
    for report in reports:
        destinations.check(report, destinations.DETECTIONS)
        if report.resolve() in taken:
            raise InputError(f"{report} cannot hold both a picture and the detections.")
