"""Exports the trained detectors: python -m benchmarks.detectors FOLDER IMAGES

It writes FOLDER/centernet.onnx and FOLDER/rtdetr.onnx, with every image in IMAGES as an example.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from trt_deform import Error
from trt_deform.formats.images import SUFFIXES
from trt_deform_export import export

from . import bccd, models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--target", default="jetpack5")
    parser.add_argument("--fp16", action="store_true", help="write FP16 graphs")
    parser.add_argument("--only", choices=models.UNTRAINED, help="export this one alone")
    options = parser.parse_args()
    files = [f for f in sorted(options.images.glob("[!.]*")) if f.suffix.lower() in SUFFIXES]
    if not files:
        parser.error(f"{options.images} is not a folder that has images")
    first, *others = map(bccd.load_image, files)
    for name in [options.only] if options.only else models.UNTRAINED:
        path = options.folder / f"{name}.onnx"
        model = models.trained(name)
        export(model, first, path, options.target, options.fp16, ["image"], examples=others)


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"Error: {error}")
