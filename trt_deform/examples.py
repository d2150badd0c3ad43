"""The inputs and PyTorch's outputs that the exporter saves beside an ONNX file."""

from __future__ import annotations

import json
import os
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InputError
from .files import PathLike, replacing
from .orders import Order

VERSION = 1
MAX_BYTES = 4 << 30
SAMPLE_SIZE = 4096
_PARTS = ("inputs", "outputs", "layers")


@dataclass
class Case:
    """One run of the model. `layers` holds `sample()` of each plugin output, in graph order."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    layers: dict[str, np.ndarray] = field(default_factory=dict)
    #: None in a file of version 1, which has only `Examples.unordered`.
    orders: list[Order] | None = None


@dataclass
class Examples:
    """The user's example, then other shapes.

    `unordered` names the outputs whose rows along axis 1 follow a top-k.
    """

    cases: list[Case]
    unordered: list[str] = field(default_factory=list)
    target: str | None = None
    #: The least error limit that suits the graph, from its check on the CPU; 0 if not known.
    tolerance: float = 0.0


def sample(array: np.ndarray) -> np.ndarray:
    """At most SAMPLE_SIZE values spread over `array`, as FP32; the same places for one size."""
    flat = np.asarray(array).reshape(-1)
    stride = max(1, -(-flat.size // SAMPLE_SIZE))
    # A stride that shares a factor with an axis would never visit some channels or columns.
    while np.gcd(stride, max(flat.size, 1)) > 1:
        stride += 1
    return flat[::stride].astype(np.float32)


def path_for(onnx_path: PathLike) -> Path:
    return Path(f"{os.fspath(onnx_path)}.examples.npz")


def save(onnx_path: PathLike, examples: Examples) -> None:
    # Tensor names may hold any character, so they go in a manifest and the arrays are numbered.
    arrays: dict[str, Any] = {}
    cases = []
    for index, case in enumerate(examples.cases):
        cases.append({part: list(getattr(case, part)) for part in _PARTS})
        for part in _PARTS:
            for position, array in enumerate(getattr(case, part).values()):
                arrays[f"{index}.{part}.{position}"] = np.asarray(array)
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise InputError("Only arrays of numbers or booleans can be saved as examples.")
    _check_size(path_for(onnx_path), sum(array.nbytes for array in arrays.values()))
    manifest = {
        "version": VERSION,
        "cases": cases,
        "unordered": list(examples.unordered),
        "target": examples.target,
    }
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    with replacing(path_for(onnx_path)) as scratch, open(scratch, "wb") as file:
        np.savez(file, **arrays)


def load(onnx_path: PathLike) -> Examples | None:
    """The examples beside `onnx_path`, or None if there is no such file."""
    path = path_for(onnx_path)
    if not path.exists():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()))
            return _read(path, archive)
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, json and numpy have a dozen types between them
        raise InputError(
            f"The examples file {path} is damaged ({type(error).__name__}: {error}).",
            "Copy it again from where the model was exported, or export again.",
        ) from error


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"The examples file {path} holds {size:,} bytes; the limit is {MAX_BYTES:,}.",
            "Export with a smaller example.",
        )


def _read(path: Path, archive: zipfile.ZipFile) -> Examples:
    def array(key: str) -> np.ndarray:
        with archive.open(f"{key}.npy") as file:
            value = np.lib.format.read_array(file, allow_pickle=False)
            # zipfile only checks an entry's CRC once it has been read to its end.
            if file.read(1) or value.dtype.kind not in "biuf":
                raise ValueError(f"{key} is not an array of numbers")
            return value

    manifest = json.loads(array("manifest").tobytes())
    if manifest["version"] != VERSION:
        raise InputError(
            f"The examples file {path} has version {manifest['version']}; "
            f"this trt-deform reads version {VERSION}.",
            "Use the same release of trt-deform for exporting and for building.",
        )
    cases = [
        Case(*({n: array(f"{i}.{p}.{k}") for k, n in enumerate(names[p])} for p in _PARTS))
        for i, names in enumerate(manifest["cases"])
    ]
    if not cases:
        raise ValueError("it has no case")
    return Examples(cases, list(manifest["unordered"]), manifest["target"])
