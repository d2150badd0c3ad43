#!/usr/bin/env python3
"""Lay out a whole detector's engine and its configuration for DeepStream or Triton.

    python jetson/configure.py deepstream m.engine FOLDER

It prints the engine's usual frame size, as HEIGHTxWIDTH.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from string import Template
from typing import Sequence

from trt_deform import Error, files
from trt_deform.detection.detector import shown_threshold
from trt_deform.formats import detector, engine_file

HERE = Path(__file__).resolve().parent


def filled(template: str, **values: object) -> bytes:
    return Template((HERE / template).read_text()).substitute(values).encode()


def deepstream(plan: bytes, model: detector.Description, usual: Sequence[int]) -> dict[str, bytes]:
    if model.frame_type != "float32":
        raise Error(
            "DeepStream's nvinfer feeds floats, and this engine takes uint8.",
            "Export with `--frame-type float32`, and build again.",
        )
    config = filled(
        "deepstream/detector.txt",
        class_count=len(model.classes),
        height=usual[1],
        width=usual[2],
        colour_format=int(model.frame_order == "bgr"),
        threshold=shown_threshold(model),
    )
    # nvinfer splits its labels at semicolons and lines, and skips empty ones.
    names = (" ".join(name.replace(";", ",").split()) or "?" for name in model.classes)
    labels = "".join(f"{name}\n" for name in names).encode()
    return {"detector.engine": plan, "nvinfer.txt": config, "labels.txt": labels}


def triton(plan: bytes, model: detector.Description) -> dict[str, bytes]:
    for_clients = json.dumps({"classes": model.classes, "frame_order": model.frame_order})
    config = filled(
        "triton/detector.pbtxt",
        frame_type="TYPE_UINT8" if model.frame_type == "uint8" else "TYPE_FP32",
        rows=model.max_detections,
        description=json.dumps(for_clients),
    )
    return {"models/detector/1/model.plan": plan, "models/detector/config.pbtxt": config}


def configure(host: str, engine: Path, folder: Path) -> str:
    plan, record = engine_file.read(engine)
    if not record or not record.detector:
        raise Error(
            f"{engine_file.record_path(engine)} does not describe a whole detector.",
            "Export with --detector, and build with `trt-deform build`.",
        )
    model = detector.parse(record.detector, engine_file.record_path(engine))
    usual = record.shapes[detector.INPUT][1]
    contents = triton(plan, model) if host == "triton" else deepstream(plan, model, usual)
    for name, data in contents.items():
        files.write_bytes(folder / name, data)
    return f"{usual[1]}x{usual[2]}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Configure DeepStream or Triton for a detector.")
    parser.add_argument("host", choices=("deepstream", "triton"))
    parser.add_argument("engine", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args(argv)
    try:
        print(configure(options.host, options.engine, options.folder))
    except Error as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
