#!/usr/bin/env python3
"""Run a whole detector on cameras or video files, and draw its boxes.

    python jetson/video.py detector.engine csi:0 csi:1 --show
    python jetson/video.py detector.engine in.mp4 -o out.mp4

Capture, inference and drawing each have a thread, so the slowest of them sets the frame rate.
The sources' frames share the engine's batch, as NV12: they are converted only to be drawn.
Any other engine is taken for a classifier, such as the demo's: see `preprocess` and `describe`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Dict, Generator, Iterator, Mapping, Sequence, TypeVar

import cv2
import numpy as np
import sources

import trt_deform
from trt_deform.detection.detector import is_detector, shown_threshold
from trt_deform.detection.drawing import colour, visible
from trt_deform.formats import destinations, preprocessing, videos
from trt_deform.formats.images import Preprocessing

Item = TypeVar("Item")
Batch = Dict[int, sources.Timed]

IMAGENET = Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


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
    with sources.opened(options.sources[0]) as source:
        for number, (frame, _) in enumerate(itertools.islice(source.frames, options.frames)):
            image = preprocess(sources.bgr(frame), shape, scaling)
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
    for index in reversed(range(len(found))):
        ink = colour(found.labels[index])[::-1]
        if found.has_masks:
            place, inside = found.mask_window(index)
            frame[place][inside] = frame[place][inside] // 2 + np.array(ink, np.uint8) // 2
        for x, y, confidence in () if found.keypoints is None else found.keypoints[index]:
            if confidence >= 0.5 and 0 <= x <= frame.shape[1] and 0 <= y <= frame.shape[0]:
                cv2.circle(frame, (int(x), int(y)), 3, ink, cv2.FILLED)
    font, size = cv2.FONT_HERSHEY_SIMPLEX, max(frame.shape[1] / 2000, 0.4)
    rows = zip(visible(found.boxes, *frame.shape[:2]), found.scores, found.labels, found.names)
    for (x1, y1, x2, y2), score, label, name in reversed(list(rows)):
        ink, text = colour(label)[::-1], f"{name if name.isascii() else label} {score:.2f}"
        (width, height), _ = cv2.getTextSize(text, font, size, 1)
        top = max(y1 - height - 6, 0)
        cv2.rectangle(frame, (x1, y1), (x2, y2), ink, 2)
        cv2.rectangle(frame, (x1, top), (x1 + width, top + height + 6), ink, cv2.FILLED)
        cv2.putText(frame, text, (x1, top + height + 2), font, size, (0, 0, 0), 1, cv2.LINE_AA)


def detect(
    detector: trt_deform.Detector, opened: Sequence[sources.Source], options: argparse.Namespace
) -> None:
    clock, draws = Clock(), options.output or options.show
    # An older detector, or one for floats, has no kernel for NV12.
    converts = not (detector.description and detector.description.packed)

    def captured() -> Iterator[tuple[Batch, list[trt_deform.Frame]]]:
        while True:
            with clock.stage("capture"):
                if (batch := next(batches, None)) is None:
                    return
                given = [frame for frame, _ in batch.values()]
                if converts:
                    given = [trt_deform.Frame(sources.bgr(frame), "bgr") for frame in given]
            yield batch, given

    def detected() -> Iterator[tuple[Batch, list[trt_deform.Detections]]]:
        for batch, given in inputs:
            with clock.stage("inference"):
                each = detector(given)
            yield batch, each

    with ExitStack() as stack:
        batches = stack.enter_context(closing(sources.batches(opened, options.frames)))
        inputs = stack.enter_context(closing(ahead(captured())))
        results = stack.enter_context(closing(ahead(detected())))
        for source in opened:  # or the threads above would wait for a camera that has stalled
            stack.callback(source.stop)
        writers = [
            stack.enter_context(videos.writing(path, source.rate, bgr=True))
            for path, source in zip(destinations_of(options), opened)
        ]
        stack.enter_context(suppress(KeyboardInterrupt))  # Ctrl-C ends a recording, and keeps it
        reported = time.perf_counter()
        for batch, each in results:
            for (number, (frame, seconds)), found in zip(batch.items(), each if draws else ()):
                with clock.stage("drawing"):
                    pixels = sources.bgr(frame)
                    draw(pixels, found)
                    if writers:
                        writers[number](pixels, seconds)
                    if options.show:
                        cv2.imshow(f"trt-deform {number}", pixels)
            clock.frames += len(batch)
            if options.show and cv2.waitKey(1) in (ord("q"), 27):
                break
            if time.perf_counter() - reported > 1:
                reported = time.perf_counter()
                print(f"{clock}; {sum(map(len, each))} boxes", flush=True)
    print(clock)
    if failed := [source.name for source in opened if source.failure]:
        raise trt_deform.Error(f"Not all of {', '.join(failed)} was read.", "See why above.")


def destinations_of(options: argparse.Namespace) -> list[Path]:
    """A video for each source: out.mp4 for one, and out-0.mp4, out-1.mp4 and so on for several."""
    path, count = options.output, len(options.sources)
    if not path or count == 1:
        return [path] if path else []
    return [path.parent / f"{path.stem}-{number}{path.suffix}" for number in range(count)]


def run(options: argparse.Namespace) -> None:
    read = {os.path.realpath(name) for name in options.sources}
    for path in destinations_of(options):
        if path.suffix.lower() not in videos.CODECS or os.path.realpath(path) in read:
            raise trt_deform.Error(f"Cannot write {path}.", "Name a new .mp4 or .avi file.")
        destinations.check(path, destinations.VIDEO)
    with ExitStack() as stack:
        model = options.engine
        if not destinations.ONNX.is_named(model):
            model = stack.enter_context(trt_deform.Engine(model))
            if not is_detector(model):
                if options.output or options.show or len(options.sources) > 1:
                    raise trt_deform.Error("-o, --show and several sources need a whole detector.")
                classify(model, options)
                return
        detector = stack.enter_context(trt_deform.Detector(model, threshold=options.threshold or 0))
        if options.threshold is None:
            detector.threshold = shown_threshold(detector.description)
        if options.labels:
            detector.classes = tuple(json.loads(options.labels.read_bytes())["labels"])
        opened = [stack.enter_context(sources.opened(name)) for name in options.sources]
        detect(detector, opened, options)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Run on each frame of cameras or videos.")
    parser.add_argument("engine", type=Path)
    parser.add_argument(
        "sources",
        nargs="+",
        help="a file, a USB camera's number, csi or csi:N, a URI, or a pipeline",
    )
    parser.add_argument("--labels", type=Path, help="the demo's resnet18_dcn.labels.json")
    parser.add_argument("--imagenet", action="store_true", help="a classifier's mean and std")
    parser.add_argument("--frames", type=int, help="stop after this many of each source")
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
