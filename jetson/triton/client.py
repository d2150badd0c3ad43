#!/usr/bin/env python3
"""Print the boxes that the detector served by serve.sh finds in images.

    python jetson/triton/client.py photo.jpg

It needs NumPy and Pillow alone, and speaks Triton's HTTP protocol with binary tensors.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Sequence
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
from PIL import Image, ImageOps

TIMEOUT = 60


def infer(url: str, frame: np.ndarray, datatype: str) -> dict[str, np.ndarray]:
    """The frame follows the JSON as raw bytes. The small outputs come back as JSON."""
    data = frame.astype({"UINT8": "u1", "FP32": "<f4"}[datatype]).tobytes()
    tensor = {"name": "frame", "shape": [1, *frame.shape], "datatype": datatype}
    inputs = [{**tensor, "parameters": {"binary_data_size": len(data)}}]
    header = json.dumps({"inputs": inputs}).encode()
    headers = {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": str(len(header)),
    }
    with urlopen(Request(f"{url}/infer", header + data, headers), timeout=TIMEOUT) as reply:
        outputs = json.load(reply)["outputs"]
    return {output["name"]: np.reshape(output["data"], output["shape"])[0] for output in outputs}


def run(url: str, paths: Sequence[Path], threshold: float) -> None:
    with urlopen(f"{url}/config", timeout=TIMEOUT) as reply:
        config = json.load(reply)
    model = json.loads(config["parameters"]["detector"]["string_value"])
    datatype = config["input"][0]["data_type"].replace("TYPE_", "")
    for path in paths:
        with Image.open(path) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError(f"{path} has more than 8 bits a pixel. Save it with 8.")
            frame = np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
        found = infer(url, frame[..., ::-1] if model["frame_order"] == "bgr" else frame, datatype)
        print(path)
        for row in np.flatnonzero(found["scores"][: int(found["count"])] >= threshold):
            name, score = model["classes"][found["labels"][row]], found["scores"][row]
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
