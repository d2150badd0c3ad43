"""Times the mask kernels alone, or what masks add to a detector's call.

python -m benchmarks.masks                  # each package's sizes, with 20 objects in 1080p
python -m benchmarks.masks m.engine a.jpg   # the 20 best detections in that image at 1080p
"""

from __future__ import annotations

import argparse
import time
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from trt_deform import Detector
from trt_deform.formats import frames, images
from trt_deform.formats.detector import Description
from trt_deform.formats.masks import WINDOW_FIELDS, PackedMasks, words_used
from trt_deform.library import abi, native
from trt_deform.library.masks import Masks
from trt_deform.runtime import memory
from trt_deform.system import driver

from .gpu import ExactBuffer, new_stream, time_graph

FRAME, OBJECTS = (1080, 1920), 20
#: For each package's smallest model: the input's side, the prototypes' channels, its settings.
KINDS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "rfdetr": (312, 256, {"masks": {}}),
    "yolo": (640, 32, {"masks": {"crop": True}, "resize": "letterbox"}),
    "mask2former": (384, 256, {"masks": {"grid": (384, 384), "nearest": True}}),
}


@dataclass
class Scene:
    """One frame's part of an engine's outputs."""

    config: Description
    frame: tuple[int, int]
    coefficients: np.ndarray
    prototypes: np.ndarray
    boxes: np.ndarray
    scores: np.ndarray
    count: int
    threshold: float = 0.0
    pixels: tuple[int, int] | None = None

    def reference(self, shift: float = 0.0) -> np.ndarray:
        """The kept rows' masks, with `shift` added to their logits."""
        assert self.config.masks
        steps = replace(self.config.masks, bias=self.config.masks.bias + shift)
        rows = np.count_nonzero(self.scores[: max(self.count, 0)] >= np.float32(self.threshold))
        pixels = self.pixels or self.frame
        boxes = self.boxes * np.tile(np.divide(pixels, self.frame)[::-1], 2)
        masks = replace(self.config, masks=steps).each_mask(
            self.coefficients[:rows], self.prototypes, boxes, self.frame, pixels
        )
        return np.array(list(masks), bool).reshape(-1, *pixels)


def objects(
    kind: str,
    frame: tuple[int, int] = FRAME,
    count: int = OBJECTS,
    rows: int = 32,
    channels: int = 0,
    side: float = 0.2,
) -> Scene:
    """Ellipses whose axes are that share of the frame's sides."""
    size, usual, settings = KINDS[kind]
    config = Description("detr", (size, size), ("a",), **settings)
    random = np.random.default_rng(0)
    centres = random.uniform(side / 2, 1 - side / 2, (rows, 2))
    start, inner, _ = np.reshape(config.preprocess.placement(*frame), (3, 2, 1, 1))
    places = (4 * np.indices((size // 4, size // 4)) + 2 - start) / inner
    distances = np.linalg.norm(places - centres[:count, :, None, None], axis=1)
    prototypes = random.normal(size=(channels or usual, *places.shape[1:]))
    prototypes[:count] = 10 * (1 - 2 * distances / side)
    boxes = np.hstack([centres - side / 2, centres + side / 2])[:, ::-1] * np.tile(frame[::-1], 2)
    return Scene(
        config,
        frame,
        np.eye(rows, len(prototypes), dtype="f4"),
        prototypes.astype("f2"),
        np.roll(boxes, 2, 1).astype("f4"),
        np.linspace(0.9, 0.1, rows, dtype="f4"),
        count,
    )


class Launch:
    """A scene in memory of the kind `buffer`, with room for so many words."""

    def __init__(self, library: abi.Library, scene: Scene, buffer: Any, words: int = 0) -> None:
        self._library, self._pixels = library, scene.pixels or scene.frame
        rows, (height, width) = len(scene.scores), self._pixels
        self.call = call = Masks.of(scene.config, scene.prototypes.shape, scene.prototypes.dtype)
        call.frame, call.pixels, call.threshold = (
            scene.frame,
            scene.pixels or (0, 0),
            scene.threshold,
        )
        call.most, call.word_capacity = rows, words or rows * (height * -(-width // 32) + 31)
        names = "prototypes", "coefficients", "boxes", "scores"
        self._buffers = {
            **{name: buffer.of(getattr(scene, name)) for name in names},
            "count": buffer.of(np.array([scene.count], np.int32)),
            "windows": buffer(8 * WINDOW_FIELDS * rows),
            "words": buffer(4 * call.word_capacity),
            "workspace": buffer(call.workspace_bytes(library)),
        }
        for name, each in self._buffers.items():
            setattr(call, name, each.address)

    def enqueue(self, stream: int = 0) -> None:
        self.call.enqueue(self._library, stream)

    def poison(self) -> None:
        for name in ("windows", "words", "workspace"):
            self._buffers[name].poison()

    def read(self) -> PackedMasks:
        windows = self._buffers["windows"].read((self.call.most, WINDOW_FIELDS), np.int64)
        words = self._buffers["words"].read((self.call.word_capacity,), np.uint32)
        return PackedMasks(self._pixels, windows, words)

    def run(self) -> PackedMasks:
        self.poison()
        self.enqueue()
        return self.read()


def time_kernels(library: abi.Library, kind: str, side: float, stream: int) -> None:
    launch = Launch(library, objects(kind, side=side), ExactBuffer)
    size = 4 * words_used(launch.run().windows)
    pinned, times = memory.Buffer(memory.gpu(0), size, pinned=True), []
    for address in (launch.call.words, pinned.address):
        launch.call.words = address
        times.append(time_graph(lambda: launch.enqueue(stream), stream, launch.poison))
    print(
        f"{kind}, {OBJECTS} objects of {side:.0%} of the sides, {size:,} bytes: "
        f"{times[0]:.1f} us to the GPU's memory, {times[1]:.1f} us to the host's"
    )


def time_detector(engine: Path, image: Path | None, turns: int = 50) -> None:
    """With and without masks in short turns, so that a change of the host's load affects both."""
    noise = np.random.default_rng(0).integers(256, size=(27, 48, 3), dtype=np.uint8)
    frame = frames.nearest(next(iter(images.pages(image)))[0] if image else noise, FRAME)
    with Detector(engine) as model:
        model.with_masks = False
        model.threshold = float(model(frame).scores[:OBJECTS].min(initial=1))
        times: dict[bool, list[float]] = {False: [], True: []}
        for model.with_masks in ([False] * 20 + [True] * 20) * turns:
            start = time.perf_counter()
            found = model(frame)
            times[model.with_masks].append(1e6 * (time.perf_counter() - start))
    boxes, masks = (float(np.median(each)) for each in times.values())
    share = sum(found.mask_window(n)[1].size for n in range(len(found))) / frame[..., 0].size
    print(
        f"{len(found)} masks, in windows of {share:.2f} frames together: {boxes:.0f} us without, "
        f"{masks:.0f} us with them ({masks / boxes - 1:+.1%})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", nargs="?", type=Path)
    parser.add_argument("image", nargs="?", type=Path)
    arguments = parser.parse_args()
    if arguments.engine:
        time_detector(arguments.engine, arguments.image)
    else:
        with driver.primary_context(0):
            for kind, side in product(KINDS, (0.2, 1.0)):
                time_kernels(native.load_library(tensorrt=False), kind, side, new_stream())
