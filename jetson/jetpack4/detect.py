#!/usr/bin/env python3
"""Print the boxes that a whole detector finds in images, on JetPack 4.6.

    python3 detect.py model.engine left.jpg right.jpg

The images may differ in size, and fill the engine's batch. This file needs infer.py beside it.
"""

import argparse
import json
import os
import sys
from typing import List, Sequence

import numpy as np
from infer import Arrays, Engine, Error

#: The pixel format's number in a layout.
BGR = 1


class Detector:
    """An engine from build.sh, and the description that it left beside the engine."""

    def __init__(self, engine: Engine, description_path: str) -> None:
        if not os.path.exists(description_path) or "frame" not in engine.inputs:
            raise Error(
                f"The engine is not a whole detector, or {description_path} is missing. "
                "Export with --detector, and build with build.sh."
            )
        with open(description_path, "rb") as file:
            description = json.loads(file.read())
        self.engine, self.classes = engine, description["classes"]
        self._step = 1 if description["frame_order"] == "bgr" else -1
        self._least, _, self._most = engine.shapes("frame")
        #: The most frames in one call of the engine.
        self.batch = self._most[0]

    def __call__(self, frames: Sequence[np.ndarray]) -> List[Arrays]:
        """Each frame's boxes, scores, labels and other rows, from uint8 [H, W, 3] in BGR.

        No mask is made here. A model's `mask_prototypes` have no rows, and are given whole.
        """
        for frame in frames:
            if frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
                raise Error(f"Expected uint8 [H, W, 3]; a frame is {frame.dtype} {frame.shape}.")
        is_packed = "frame_layout" in self.engine.inputs
        step = self.batch if is_packed or len({frame.shape for frame in frames}) == 1 else 1
        found = []
        for start in range(0, len(frames), step):
            batch = frames[start : start + step]
            inputs = self._packed if is_packed else self._floats
            outputs = self.engine(inputs(batch, max(len(batch), self._least[0])))
            for slot, count in enumerate(outputs.pop("count").ravel()[: len(batch)]):
                if count < 0:
                    raise Error(f"The engine refuses a frame of {batch[slot].shape}. Resize it.")
                found.append({name: rows[slot, :count] for name, rows in outputs.items()})
                if "mask_prototypes" in outputs:
                    found[-1]["mask_prototypes"] = outputs["mask_prototypes"][slot]
        return found

    def _packed(self, frames: Sequence[np.ndarray], slots: int) -> Arrays:
        """Each frame's bytes as a row of 32-bit words, and how it lies in them."""
        size, limit = max(frame.size for frame in frames), 4 * self._most[1]
        if size > limit:
            raise Error(
                f"A frame has {size:,} bytes, and the engine takes up to {limit:,}. "
                "Export with a larger --max-frame."
            )
        row = min(max(-(-size // 16) * 16, 4 * self._least[1]), limit)
        data, layouts = np.zeros((slots, row), np.uint8), np.zeros((slots, 5), np.int32)
        for slot, frame in enumerate(frames):
            data[slot, : frame.size] = frame.ravel()
            layouts[slot, :4] = len(frame), frame.shape[1], BGR, frame[0].size
        return {"frame": data.view(np.int32), "frame_layout": layouts}

    def _floats(self, frames: Sequence[np.ndarray], slots: int) -> Arrays:
        pixels = np.zeros((slots, *frames[0].shape), np.float32)
        pixels[: len(frames)] = [frame[..., :: self._step] for frame in frames]
        return {"frame": pixels}


def print_boxes(detector: Detector, paths: Sequence[str], threshold: float) -> None:
    import cv2

    frames = []
    for path in paths:
        frame = cv2.imread(path)
        if frame is None:
            raise Error(f"Cannot read {path} as an image.")
        frames.append(frame)
    for path, found in zip(paths, detector(frames)):
        print(path)
        for box, score, label in zip(found["boxes"], found["scores"], found["labels"]):
            if score >= threshold:
                print(f"  {detector.classes[label]} {score:.3f}", *(f"{side:.1f}" for side in box))


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a whole detector on images.")
    parser.add_argument("engine")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--threshold", type=float, default=0.3, help="the least score (0.3)")
    parser.add_argument("--library", help="libtrt_deform.so (beside the engine)")
    options = parser.parse_args()
    library = options.library or os.path.join(os.path.dirname(options.engine), "libtrt_deform.so")
    try:
        with Engine(options.engine, library) as engine:
            detector = Detector(engine, f"{options.engine}.detector.json")
            for at in range(0, len(options.images), detector.batch):
                print_boxes(detector, options.images[at : at + detector.batch], options.threshold)
    except (Error, ImportError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
