#!/usr/bin/env python3
"""Lay out a whole detector's engine and its configuration for DeepStream or Triton.

    python jetson/configure.py deepstream m.engine FOLDER

For DeepStream it prints the properties that nvstreammux needs.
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
from trt_deform.formats.shapes import Range, Shape
from trt_deform.operators.frame import Layout

HERE = Path(__file__).resolve().parent
# A request waits a millisecond at most for others to join it.
DYNAMIC_BATCHING = "dynamic_batching { max_queue_delay_microseconds: 1000 }"


def filled(template: str, **values: object) -> bytes:
    return Template((HERE / template).read_text()).substitute(values).encode()


def deepstream(
    plan: bytes, model: detector.Description, shapes: Range, count: Shape
) -> dict[str, bytes]:
    if model.frame_type != "float32":
        raise Error(
            "DeepStream's nvinfer feeds floats, and this engine takes bytes.",
            "Export with `--frame-type float32`, and build again.",
        )
    if not count:
        raise Error(
            "This engine's `count` has only a batch axis, on which DeepStream 6.3 cannot start.",
            "Bring its ONNX file up to date with `trt-deform rewrite`, and build again.",
        )
    _, usual, most = shapes
    config = filled(
        "deepstream/detector.txt",
        batch=most[0],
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


def muxer(model: detector.Description, shapes: Range) -> str:
    """nvstreammux scales every source to one size, and must not stretch what a model pads."""
    _, height, width, _ = shapes[1]
    return f"height={height} width={width} enable-padding={int(model.resize != 'stretch')}"


def triton(
    plan: bytes, model: detector.Description, shapes: Range, count: Shape
) -> dict[str, bytes]:
    least, _, most = shapes
    # Triton joins requests along a first axis that starts at 1, and leaves it out of `dims`.
    joins = least[0] == 1 < most[0]

    def tensor(name: str, dtype: str, *dims: int) -> str:
        whole = list(dims if joins else (most[0], *dims))
        return f'  {{ name: "{name}", data_type: TYPE_{dtype}, dims: {whole} }}'

    sides = [low if low == high else -1 for low, high in zip(least[1:], most[1:])]
    dtype = "INT32" if model.packed else {"uint8": "UINT8", "float32": "FP32"}[model.frame_type]
    inputs = [tensor(detector.INPUT, dtype, *sides)]
    if model.packed:
        inputs.append(tensor(detector.LAYOUT, "INT32", len(Layout._fields)))
    outputs = [
        tensor("boxes", "FP32", model.max_detections, 4),
        tensor("scores", "FP32", model.max_detections),
        tensor("labels", "INT32", model.max_detections),
        tensor("count", "INT32", *count),
        # Triton needs every output named, and takes the types and shapes from the engine.
        *(f"  {{ name: {json.dumps(name)} }}" for name in model.outputs[len(detector.OUTPUTS) :]),
    ]
    for_clients = {
        "classes": model.classes,
        "frame_order": model.frame_order,
        "least": least,
        "most": most,
    }
    config = filled(
        "triton/detector.pbtxt",
        batching=f"{most[0]}\n{DYNAMIC_BATCHING}" if joins else 0,
        inputs=",\n".join(inputs),
        outputs=",\n".join(outputs),
        description=json.dumps(json.dumps(for_clients)),
    )
    return {"models/detector/1/model.plan": plan, "models/detector/config.pbtxt": config}


def configure(host: str, engine: Path, folder: Path) -> None:
    plan, record = engine_file.read(engine)
    if not record or not record.detector:
        raise Error(
            f"{engine_file.record_path(engine)} does not describe a whole detector.",
            "Export with --detector, and build with `trt-deform build`.",
        )
    model = detector.parse(record.detector, engine_file.record_path(engine))
    shapes = record.shapes[detector.INPUT]
    count = () if record.detector["version"] == 1 else (1,)  # its shape after the batch axis
    if host == "triton":
        contents = triton(plan, model, shapes, count)
    else:
        contents = deepstream(plan, model, shapes, count)
        print(muxer(model, shapes))
    for name, data in contents.items():
        files.write_bytes(folder / name, data)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Configure DeepStream or Triton for a detector.")
    parser.add_argument("host", choices=("deepstream", "triton"))
    parser.add_argument("engine", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args(argv)
    try:
        configure(options.host, options.engine, options.folder)
    except Error as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
