"""The small files of a labelled set: one for each image, and lists of images."""

from __future__ import annotations

import json
from pathlib import Path

from trt_deform.errors import InputError

MAX_BYTES = 64 << 20


def read_bytes(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path} has {size:,} bytes; the limit for a file of labels is {MAX_BYTES:,}.",
                "Move it out of the labels' folder, or convert the labels to COCO JSON.",
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Name the labels.") from error


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not text in UTF-8 or UTF-16: {error}.", "Save it as UTF-8."
        ) from error


def read_lines(path: Path) -> dict[int, str]:
    """By their numbers, without empty lines and comments."""
    lines = enumerate(map(str.strip, read_text(path).splitlines()), 1)
    return {number: line for number, line in lines if line and not line.startswith("#")}
