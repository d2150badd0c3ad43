#!/usr/bin/env python3
"""Run a whole detector on a camera or a video file, and draw its boxes.

    python jetson/video.py detector.engine csi --show
    python jetson/video.py detector.engine in.mp4 -o out.mp4

Capture, inference and drawing each have a thread, so the slowest of them sets the frame rate.
Any other engine is taken for a classifier, such as the demo's: see `preprocess` and `describe`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Generator, Iterator, Mapping, Optional, Sequence, Tuple, TypeVar

import cv2
import numpy as np

import trt_deform
from trt_deform.detection.detector import is_detector, shown_threshold
from trt_deform.detection.drawing import colour, visible
from trt_deform.formats import destinations, preprocessing, videos
from trt_deform.formats.images import Preprocessing

Item = TypeVar("Item")
#: A BGR frame, and its time in seconds if it is from a file.
Timed = Tuple[np.ndarray, Optional[float]]

IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
# The sink keeps only the newest frame, so that a slow model does not fall behind the camera.
CSI_CAMERA = (
    "nvarguscamerasrc ! video/x-raw(memory:NVMM),width=1280,height=720 ! nvvidconv ! "
    "video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR ! "
    "appsink drop=true max-buffers=1"
)


def opened(source: str) -> tuple[float, Iterator[Timed]]:
    """The frames a second, and the frames. PyAV reads a file, and OpenCV a camera."""
    if source == "csi":
        capture = cv2.VideoCapture(CSI_CAMERA, cv2.CAP_GSTREAMER)
    elif source.isdecimal() or not Path(source).is_file():
        capture = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    else:
        video = videos.Video(Path(source))
        return float(video.rate), decoded(video)
    return capture.get(cv2.CAP_PROP_FPS), filmed(source, capture)


def decoded(video: videos.Video) -> Iterator[Timed]:
    with video:
        for frame in video:
            yield np.ascontiguousarray(frame.pixels[..., ::-1]), frame.time
    if video.faults or video.cut_short:
        print(f"{video.path} is damaged or cut short: frames are missing.", file=sys.stderr)


def filmed(source: str, capture: cv2.VideoCapture) -> Iterator[Timed]:
    try:
        ok, frame = capture.read()
        if not ok:
            raise trt_deform.Error(
                f"Cannot read a frame from {source}.",
                "Check the file or the camera. `csi` needs JetPack's OpenCV, not pip's.",
            )
        while ok:
            yield frame, None
            ok, frame = capture.read()
    finally:
        capture.release()


def frames(source: str) -> Iterator[np.ndarray]:
    return (frame for frame, _ in opened(source)[1])


def preprocess(frame: np.ndarray, shape: Sequence[int], scaling: Preprocessing) -> np.ndarray:
    """A BGR frame as the model's [N, 3, H, W]."""
    pixels = cv2.resize(frame, (shape[3], shape[2]), interpolation=cv2.INTER_AREA)
    pixels = (pixels if scaling.bgr else pixels[..., ::-1]) / np.float32(255)
    pixels = (pixels - np.array(scaling.mean, np.float32)) / np.array(scaling.std, np.float32)
    return np.broadcast_to(pixels.transpose(2, 0, 1), shape)


def describe(outputs: Mapping[str, np.ndarray], labels: Sequence[str]) -> str:
    best = int(next(iter(outputs.values()))[0].argmax())
    return labels[best] if best < len(labels) else f"class {best}"


def classify(engine: trt_deform.Engine, options: argparse.Namespace) -> None:
    labels = json.loads(options.labels.read_bytes())["labels"] if options.labels else []
    smallest, usual, _ = next(iter(engine.inputs.values())).range
    if len(usual) != 4 or usual[1] != 3:
        raise trt_deform.Error(f"Expected an input of [N, 3, H, W]; {engine.path} takes {usual}.")
    # The demo's labels also tell that this is its model, which was trained on ImageNet.
    is_demo = options.labels and options.labels.name == "resnet18_dcn.labels.json"
    scaling = IMAGENET if options.imagenet or is_demo else preprocessing.of_engine(engine.path)
    if scaling is None:
        raise trt_deform.Error(
            f"{engine.path} does not say how its images are normalised.",
            "Add --imagenet if that is right, or export the model with --mean and --std.",
        )
    shape, outputs = (smallest[0], *usual[1:]), None
    for number, frame in enumerate(itertools.islice(frames(options.source), options.frames)):
        image = preprocess(frame, shape, scaling)
        start = time.perf_counter()
        outputs = engine(image, out=outputs)  # every frame fills the same arrays
        milliseconds = 1000 * (time.perf_counter() - start)
        print(f"frame {number}: {describe(outputs, labels)}, {milliseconds:.1f} ms")


def ahead(items: Iterator[Item]) -> Generator[Item, None, None]:
    """`items`, each made in another thread while the caller works on the one before."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


class Clock:
    """The frame rate, and each stage's own time. They overlap, so they add up to more."""

    def __init__(self) -> None:
        self.frames, self._start = 0, time.perf_counter()
        self._totals: dict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        seconds, count = self._totals[name]
        self._totals[name] = seconds + time.perf_counter() - start, count + 1

    def __str__(self) -> str:
        rate = self.frames / (time.perf_counter() - self._start)
        stages = (f"{name} {1000 * s / n:.1f} ms" for name, (s, n) in self._totals.copy().items())
        return f"{self.frames} frames, {rate:.1f} frames a second; {', '.join(stages)}"


def draw(frame: np.ndarray, found: trt_deform.Detections) -> None:
    """On a BGR frame, with the best boxes on top."""
    font, size = cv2.FONT_HERSHEY_SIMPLEX, max(frame.shape[1] / 2000, 0.4)
    rows = zip(visible(found.boxes, *frame.shape[:2]), found.scores, found.labels, found.names)
    for (x1, y1, x2, y2), score, label, name in reversed(list(rows)):
        ink, text = colour(label)[::-1], f"{name if name.isascii() else label} {score:.2f}"
        (width, height), _ = cv2.getTextSize(text, font, size, 1)
        top = max(y1 - height - 6, 0)
        cv2.rectangle(frame, (x1, y1), (x2, y2), ink, 2)
        cv2.rectangle(frame, (x1, top), (x1 + width, top + height + 6), ink, cv2.FILLED)
        cv2.putText(frame, text, (x1, top + height + 2), font, size, (0, 0, 0), 1, cv2.LINE_AA)


def detect(detector: trt_deform.Detector, options: argparse.Namespace) -> None:
    (rate, shown), clock = opened(options.source), Clock()

    def captured() -> Iterator[tuple[Timed, np.ndarray]]:
        source = itertools.islice(shown, options.frames)
        while True:
            with clock.stage("capture"):
                if (timed := next(source, None)) is None:
                    return
                given = timed[0]
                if detector.frame_order == "rgb":
                    given = cv2.cvtColor(given, cv2.COLOR_BGR2RGB)
            yield timed, given

    def detected() -> Iterator[tuple[Timed, trt_deform.Detections]]:
        for timed, given in inputs:
            with clock.stage("inference"):
                found = detector(given)
            yield timed, found

    with ExitStack() as stack:
        inputs = stack.enter_context(closing(ahead(captured())))
        results = stack.enter_context(closing(ahead(detected())))
        add = options.output and stack.enter_context(videos.writing(options.output, rate, bgr=True))
        stack.enter_context(suppress(KeyboardInterrupt))  # Ctrl-C ends a recording, and keeps it
        reported = time.perf_counter()
        for (frame, seconds), found in results:
            with clock.stage("drawing"):
                draw(frame, found)
                if add:
                    add(frame, seconds)
                if options.show:
                    cv2.imshow("trt-deform", frame)
            clock.frames += 1
            if options.show and cv2.waitKey(1) in (ord("q"), 27):
                break
            if time.perf_counter() - reported > 1:
                reported = time.perf_counter()
                print(f"{clock}; {len(found)} boxes", flush=True)
    print(clock)


def run(options: argparse.Namespace) -> None:
    if options.output:
        suffix, same = options.output.suffix.lower(), options.output.resolve()
        if suffix not in videos.CODECS or same == Path(options.source).resolve():
            raise trt_deform.Error(
                f"Cannot write {options.output}.", "Name a new .mp4 or .avi file."
            )
        destinations.check(options.output, destinations.VIDEO)
    with ExitStack() as stack:
        model = options.engine
        if not destinations.ONNX.is_named(model):
            model = stack.enter_context(trt_deform.Engine(model))
            if not is_detector(model):
                if options.output or options.show:
                    raise trt_deform.Error("-o and --show need a whole detector.")
                classify(model, options)
                return
        detector = stack.enter_context(trt_deform.Detector(model, threshold=options.threshold or 0))
        if options.threshold is None:
            detector.threshold = shown_threshold(detector.description)
        if options.labels:
            detector.classes = tuple(json.loads(options.labels.read_bytes())["labels"])
        detect(detector, options)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Run on each frame of a camera or a video.")
    parser.add_argument("engine", type=Path)
    parser.add_argument("source", help="a video file, a USB camera's number, or csi")
    parser.add_argument("--labels", type=Path, help="the demo's resnet18_dcn.labels.json")
    parser.add_argument("--imagenet", action="store_true", help="a classifier's mean and std")
    parser.add_argument("--frames", type=int, help="stop after this many")
    parser.add_argument("--threshold", type=float, help="the least score to draw (0.3)")
    parser.add_argument("--show", action="store_true", help="in a window; q closes it")
    parser.add_argument("-o", "--output", type=Path, help="an .mp4 or .avi file to draw in")
    try:
        run(parser.parse_args(argv))
    except (trt_deform.Error, OSError, ValueError, cv2.error) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
