#!/usr/bin/env python3
"""Run an image classifier, such as the demo's, on a camera or a video file.

    python jetson/video.py resnet18_dcn.engine 0 --labels resnet18_dcn.labels.json

For another kind of model, change `preprocess` and `describe`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import cv2
import numpy as np

import trt_deform

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)
# The sink keeps only the newest frame, so that a slow model does not fall behind the camera.
CSI_CAMERA = (
    "nvarguscamerasrc ! video/x-raw(memory:NVMM),width=1280,height=720 ! nvvidconv ! "
    "video/x-raw,format=BGRx ! videoconvert ! video/x-raw,format=BGR ! "
    "appsink drop=true max-buffers=1"
)


def frames(source: str) -> Iterator[np.ndarray]:
    if source == "csi":
        capture = cv2.VideoCapture(CSI_CAMERA, cv2.CAP_GSTREAMER)
    else:
        capture = cv2.VideoCapture(int(source) if source.isdecimal() else source)
    try:
        ok, frame = capture.read()
        if not ok:
            raise trt_deform.Error(
                f"Cannot read a frame from {source}.",
                "Check the file or the camera. `csi` needs JetPack's OpenCV, not pip's.",
            )
        while ok:
            yield frame
            ok, frame = capture.read()
    finally:
        capture.release()


def preprocess(frame: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A BGR frame as the model's [N, 3, H, W]."""
    rgb = cv2.resize(frame, (shape[3], shape[2]), interpolation=cv2.INTER_AREA)[..., ::-1]
    return np.broadcast_to(((rgb / np.float32(255) - MEAN) / STD).transpose(2, 0, 1), shape)


def describe(outputs: Mapping[str, np.ndarray], labels: Sequence[str]) -> str:
    best = int(next(iter(outputs.values()))[0].argmax())
    return labels[best] if best < len(labels) else f"class {best}"


def run(path: Path, source: str, labels: Sequence[str], limit: int | None) -> None:
    with trt_deform.Engine(path) as engine:
        smallest, usual, _ = next(iter(engine.inputs.values())).range
        if len(usual) != 4 or usual[1] != 3:
            raise trt_deform.Error(f"Expected an input of [N, 3, H, W]; {path} takes {usual}.")
        shape, outputs = (smallest[0], *usual[1:]), None
        for number, frame in enumerate(itertools.islice(frames(source), limit)):
            image = preprocess(frame, shape)
            start = time.perf_counter()
            outputs = engine(image, out=outputs)  # every frame fills the same arrays
            milliseconds = 1000 * (time.perf_counter() - start)
            print(f"frame {number}: {describe(outputs, labels)}, {milliseconds:.1f} ms")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Classify each frame of a camera or a video.")
    parser.add_argument("engine", type=Path)
    parser.add_argument("source", help="a video file, a USB camera's number, or csi")
    parser.add_argument("--labels", type=Path, help="the demo's resnet18_dcn.labels.json")
    parser.add_argument("--frames", type=int, help="stop after this many")
    options = parser.parse_args(argv)
    try:
        labels = json.loads(options.labels.read_bytes())["labels"] if options.labels else []
        run(options.engine, options.source, labels, options.frames)
    except (trt_deform.Error, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
