"""Exports the trained detectors: python -m benchmarks.detectors FOLDER IMAGES

It writes FOLDER/centernet.onnx and FOLDER/rtdetr.onnx, with every image in IMAGES as an example.
They are whole detectors, from a frame to boxes; --raw writes the networks alone.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trt_deform import Error
from trt_deform.formats.images import is_image
from trt_deform_export import export

from . import bccd, models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--target", default="jetpack5")
    parser.add_argument("--fp16", action="store_true", help="write FP16 graphs")
    parser.add_argument("--only", choices=models.UNTRAINED, help="export this one alone")
    parser.add_argument("--raw", action="store_true", help="write the networks alone")
    parser.add_argument("--dynamic", action="store_true", help="take any batch")
    parser.add_argument("--examples", type=int, help="save only this many images")
    parser.add_argument("--suffix", default="", help="add this to the files' names")
    options = parser.parse_args()
    files = [f for f in sorted(options.images.glob("[!.]*")) if is_image(f)][: options.examples]
    if not files:
        parser.error(f"{options.images} is not a folder that has images")
    first, *others = map(bccd.load_image, files if options.raw else files[:1])
    whole = None if options.raw else {**bccd.DETECTOR, "frames": list(map(bccd.load_frame, files))}
    for name in [options.only] if options.only else models.UNTRAINED:
        path = options.folder / f"{name}{options.suffix}.onnx"
        model = models.trained(name)
        target, fp16 = options.target, options.fp16
        axes = {"image": {0: "batch"}} if options.dynamic else None
        export(
            model, first, path, target, fp16, ["image"], None, axes, examples=others, detector=whole
        )


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"Error: {error}")
