"""For build.sh: save a whole detector's description, and print trtexec's options for its shapes.

    python3 describe.py MODEL.onnx DESCRIPTION.json [BATCH]

JetPack 4.6 has no onnx package, so this reads the few fields that it needs by their numbers.
"""

import json
import sys
from typing import Any, Dict, List, Tuple


def varint(data: memoryview, at: int) -> Tuple[int, int]:
    """The number at `at`, and where it ends."""
    value = shift = 0
    while True:
        value, shift, at = value | (data[at] & 127) << shift, shift + 7, at + 1
        if data[at - 1] < 128:
            return value, at


def fields(message: memoryview, number: int, *inner: int) -> List[Any]:
    """The values of a protobuf message's field, or of the fields `inner` within those."""
    found: List[Any] = []
    at = 0
    while at < len(message):
        tag, at = varint(message, at)
        size, at = varint(message, at)
        value, at = (message[at : at + size], at + size) if tag & 7 == 2 else (size, at)
        if tag >> 3 == number:
            found += fields(value, *inner) if inner else [value]  # type: ignore[arg-type]
    return found


def named(messages: List[memoryview], name: bytes) -> memoryview:
    return next(message for message in messages if fields(message, 1) == [name])


def shapes(description: Dict[str, Any], batches: List[int]) -> List[str]:
    """The least, the usual and the largest."""
    sizes = [description[f"{kind}_frame"] for kind in ("min", "opt", "max")]
    if not description.get("packed"):
        return [f"frame:{n}x{height}x{width}x3" for n, (height, width) in zip(batches, sizes)]
    # In 32-bit words: from grey, through RGB, to RGBA.
    words = [
        -(-height * width * depth // 16) * 4 for (height, width), depth in zip(sizes, (1, 3, 4))
    ]
    return [f"frame:{n}x{count},frame_layout:{n}x5" for n, count in zip(batches, words)]


def main(path: str, description_path: str, batch: str = "") -> None:
    if batch and not (batch.isdecimal() and int(batch)):
        sys.exit(f"Error: {batch} is not a batch.\nRemedy: Give a whole number from 1.")
    with open(path, "rb") as file:
        model = memoryview(file.read())
    try:
        text = bytes(fields(named(fields(model, 14), b"trt_deform.detector"), 2)[0])
        description = json.loads(text)
        # graph.input, and then type.tensor_type.shape.dim; only a fixed axis has a dim_value
        fixed = fields(fields(named(fields(model, 7, 11), b"frame"), 2, 1, 2, 1)[0], 1)
    except (IndexError, StopIteration, TypeError, ValueError):
        sys.exit(f"Error: {path} is damaged.\nRemedy: Copy it again.")
    if fixed and batch and int(batch) != fixed[0]:
        sys.exit(
            f"Error: {path} has a fixed batch of {fixed[0]}.\n"
            "Remedy: Leave --batch out, or export with `--dynamic 0`."
        )
    batches = fixed * 3 or [1, int(batch or 1), int(batch or 1)]
    for kind, shape in zip(("min", "opt", "max"), shapes(description, batches)):
        print(f"--{kind}Shapes={shape}")
    with open(description_path, "wb") as saved:
        saved.write(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
