#!/usr/bin/env python3
"""Print the boxes that the detector served by serve.sh finds in images.

    python jetson/triton/client.py left.jpg right.jpg

It needs NumPy and Pillow alone, and speaks Triton's HTTP protocol with binary tensors.
"""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Dict, Sequence
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from PIL import Image, ImageOps

TIMEOUT = 60
DTYPES = {"UINT8": "u1", "INT32": "<i4", "FP32": "<f4"}
#: The pixel format's number in a layout.
RGB = 0
#: Those to ask for. A model may have more, such as "keypoints".
OUTPUTS = ("boxes", "scores", "labels", "count")
Arrays = Dict[str, np.ndarray]


class Detector:
    """A served detector. Any thread may call it."""

    def __init__(self, url: str) -> None:
        with urlopen(f"{url}/config", timeout=TIMEOUT) as reply:
            config = json.load(reply)
        model = json.loads(config["parameters"]["detector"]["string_value"])
        self.url, self.classes, self.bgr = url, model["classes"], model["frame_order"] == "bgr"
        self.least, self.most = model["least"], model["most"]
        self.types = {x["name"]: x["data_type"].replace("TYPE_", "") for x in config["input"]}
        #: How many requests Triton can join, and the frames in each: a fixed batch is sent whole.
        self.joined = max(config.get("max_batch_size", 0), 1)
        self.slots = self.most[0] // self.joined

    def __call__(self, frames: Sequence[np.ndarray]) -> list[Arrays]:
        """Each frame's boxes, scores and labels, from up to `slots` RGB frames [H, W, 3]."""
        is_packed = "frame_layout" in self.types
        if not is_packed and len({frame.shape for frame in frames}) > 1:
            return [found for frame in frames for found in self([frame])]
        outputs = self.infer(self.packed(frames) if is_packed else self.stacked(frames))
        counts = outputs.pop("count").ravel()[: len(frames)]
        if counts.min() < 0:
            raise ValueError(
                f"The engine refuses a frame of shape {frames[int(counts.argmin())].shape}."
            )
        return [
            {name: rows[slot, :count] for name, rows in outputs.items()}
            for slot, count in enumerate(counts)
        ]

    def packed(self, frames: Sequence[np.ndarray]) -> Arrays:
        """Each frame's bytes as a row of 32-bit words, and how it lies in them.

        A row's length depends only on the frames' size, so requests of one size can be joined.
        """
        size, limit = max(frame.size for frame in frames), 4 * self.most[1]
        if size > limit:
            raise ValueError(f"A frame has {size:,} bytes, and the engine takes up to {limit:,}.")
        row = np.clip(-(-size // 16) * 16, 4 * self.least[1], limit)
        data, layouts = np.zeros((self.slots, row), np.uint8), np.zeros((self.slots, 5), np.int32)
        for slot, frame in enumerate(frames):
            height, width, _ = frame.shape
            data[slot, : frame.size] = frame.ravel()
            layouts[slot] = height, width, RGB, 3 * width, 0
        return {"frame": data.view("<i4"), "frame_layout": layouts}

    def stacked(self, frames: Sequence[np.ndarray]) -> Arrays:
        pixels = np.zeros((self.slots, *frames[0].shape), np.uint8)
        pixels[: len(frames)] = frames
        return {"frame": pixels[..., ::-1] if self.bgr else pixels}

    def infer(self, inputs: Arrays) -> Arrays:
        """The inputs follow the JSON as raw bytes. The small outputs come back as JSON."""
        tensors, data = [], []
        for name, array in inputs.items():
            data.append(array.astype(DTYPES[self.types[name]], copy=False).tobytes())
            tensor = {"name": name, "shape": array.shape, "datatype": self.types[name]}
            tensors.append({**tensor, "parameters": {"binary_data_size": len(data[-1])}})
        header = json.dumps(
            {"inputs": tensors, "outputs": [{"name": name} for name in OUTPUTS]}
        ).encode()
        headers = {
            "Content-Type": "application/octet-stream",
            "Inference-Header-Content-Length": str(len(header)),
        }
        request = Request(f"{self.url}/infer", b"".join([header, *data]), headers)
        with urlopen(request, timeout=TIMEOUT) as reply:
            outputs = json.load(reply)["outputs"]
        return {output["name"]: np.reshape(output["data"], output["shape"]) for output in outputs}


def read(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        if image.mode.startswith(("I", "F")):
            raise ValueError(f"{path} has more than 8 bits a pixel. Save it with 8.")
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def run(url: str, paths: Sequence[Path], threshold: float) -> None:
    detector = Detector(url)
    groups = [paths[at : at + detector.slots] for at in range(0, len(paths), detector.slots)]
    # Triton can join only the requests that it has at one time.
    with ThreadPoolExecutor(detector.joined) as pool:
        replies = pool.map(lambda group: detector([read(path) for path in group]), groups)
        for path, found in zip(paths, itertools.chain.from_iterable(replies)):
            print(path)
            for row in np.flatnonzero(found["scores"] >= threshold):
                name, score = detector.classes[found["labels"][row]], found["scores"][row]
                print(f"  {name} {score:.3f}", *(f"{side:.1f}" for side in found["boxes"][row]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Send images to a detector in Triton.")
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="Triton's HTTP address")
    parser.add_argument("--threshold", type=float, default=0.3, help="the least score (0.3)")
    options = parser.parse_args(argv)
    try:
        run(f"{options.url.rstrip('/')}/v2/models/detector", options.images, options.threshold)
    except HTTPError as error:
        sys.exit(f"Error: Triton answers {error.read().decode(errors='replace')}")
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}\nRemedy: check the images, and that Triton is at {options.url}.")


if __name__ == "__main__":
    main()
