"""`trt-deform run` on a whole detector: images and videos to printed, saved and drawn boxes."""

from __future__ import annotations

import sys
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Generator, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from trt_deform.detection import drawing
from trt_deform.detection.detections import Detections
from trt_deform.detection.detector import Detector
from trt_deform.detection.read_ahead import ReadAhead
from trt_deform.errors import InputError, SetupError
from trt_deform.formats import arrays, coco, destinations, detector, feeds, images, videos
from trt_deform.formats.destinations import IMAGE, VIDEO

from .run_files import skip, title

_KINDS = "image, video or .npy frame"
_KEPT_SUFFIXES = (".jpg", ".jpeg", ".png")


@dataclass
class _Input:
    path: Path
    #: None for a video.
    pages: int | None
    #: Once it has been opened.
    video: videos.Video | None = None


class _Frame(NamedTuple):
    picture: coco.Picture
    #: In RGB.
    pixels: np.ndarray
    #: For how many milliseconds an animation shows it.
    duration: float = 0

    @property
    def title(self) -> str:
        return title(Path(self.picture.file_name), self.picture.frame)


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
    files = (_frames(source, model) for source in inputs)
    with closing(ReadAhead(model, files, lambda f: (model.ordered(f.pixels), f.title))) as reader:
        for source, target in zip(inputs, drawn):
            before = job.frames
            try:
                job.run(source, reader.next_file(), target)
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


def _frames(source: _Input, model: Detector) -> Generator[_Frame, None, None]:
    name = str(source.path)
    try:
        if source.pages is None:
            with videos.Video(source.path) as source.video:
                for pixels, number, time, damaged in source.video:
                    yield _Frame(
                        coco.Picture(name, frame=number, time=time, damaged=damaged), pixels
                    )
            return
        pages = _array(source.path, model) if _is_array(source.path) else images.pages(source.path)
        for number, (pixels, duration) in enumerate(pages):
            picture = coco.Picture(name, frame=number if source.pages > 1 else None)
            yield _Frame(picture, pixels, duration)
    except InputError as error:
        raise _UnreadableError(error.cause, error.remedy) from error


class _Job:
    """Prints, keeps and draws the results of one input after another."""

    def __init__(self, model: Detector, quiet: bool, keep: bool) -> None:
        self._model, self._quiet, self._keep = model, quiet, keep
        self.frames = 0
        self.pictures: list[coco.Picture] = []
        #: A sentence for each input that could not be read to its end.
        self.unfinished: list[str] = []

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text)

    def run(
        self, source: _Input, results: Iterable[tuple[_Frame, Detections]], target: Path | None
    ) -> None:
        if source.pages is None:
            self._video(source, results, target)
        else:
            self._image(results, target)
        if target:
            self.say(f"  drawn in {target}")

    def _report(self, frame: _Frame, found: Detections) -> None:
        picture, least = frame.picture, self._model.threshold
        name = frame.title + " (damaged)" * picture.damaged
        self.say(f"{name}: {len(found) or 'none'} with a score of {least:g} or more")
        width = max(map(len, found.names), default=0)
        for name, score, (x1, y1, x2, y2) in zip(found.names, found.scores, found.boxes):
            self.say(
                f"  {name:<{width}}  {score:.3f}  ({x1:.1f}, {y1:.1f}) to ({x2:.1f}, {y2:.1f})"
            )
        self.frames += 1
        if self._keep:
            picture.boxes = _boxes(found)
            picture.size = frame.pixels.shape[0], frame.pixels.shape[1]
            self.pictures.append(picture)

    def _image(self, results: Iterable[tuple[_Frame, Detections]], target: Path | None) -> None:
        with drawing.writing(target, tidy=not self.frames) if target else nullcontext() as add:
            for frame, found in results:
                self._report(frame, found)
                if add:
                    add(drawing.draw(frame.pixels, found), frame.duration)

    def _video(
        self, source: _Input, results: Iterable[tuple[_Frame, Detections]], target: Path | None
    ) -> None:
        path, damaged, add = source.path, 0, None
        with ExitStack() as stack:
            for frame, found in results:
                self._report(frame, found)
                number, time = frame.picture.frame, frame.picture.time or 0.0
                damaged += frame.picture.damaged
                if target and (video := source.video):
                    add = add or stack.enter_context(
                        videos.writing(target, video.rate, aspect=video.aspect)
                    )
                    add(drawing.draw(frame.pixels, found), time)
        video = source.video
        assert video
        if video.streams > 1:
            print(f"{path} has {video.streams} videos; the largest is run.", file=sys.stderr)
        if video.cut_short:
            self.unfinished.append(f"{path} is cut short after frame {number}, at {time:.2f} s.")
        elif video.faults:
            print(
                f"{path} is damaged: what cannot be decoded is left out, and {damaged} of the "
                "other frames are marked as damaged.",
                file=sys.stderr,
            )


def _boxes(found: Detections) -> list[coco.Box]:
    boxes = coco.boxes_of(found.boxes.tolist(), found.scores.tolist(), found.names)
    others = {n: np.nan_to_num(x) for n, x in found.extras.items() if n != detector.KEYPOINTS}
    for index, box in enumerate(boxes):
        fields = found.coco_fields(index)
        boxes[index] = box._replace(
            area=int(found.mask_window(index)[1].sum()) if found.has_masks else box.area,
            mask=fields.get("segmentation"),
            keypoints=fields.get("keypoints"),
            extras={name: values[index].tolist() for name, values in others.items()},
        )
    return boxes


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
