"""The inputs and PyTorch's outputs that the exporter saves beside an ONNX file."""

from __future__ import annotations

import json
import math
import operator
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from trt_deform import files
from trt_deform.errors import InputError, StaleError, raise_if_exhausted
from trt_deform.files import PathLike, quoted

from . import destinations
from .arrays import read_entry, write_archive
from .detector import Description, parse
from .orders import Order

VERSION = 2
MAX_BYTES = 4 << 30
SAMPLE_SIZE = 4096
#: A file that does not say whether its graph is INT8 has a larger tolerance only if it is.
_MOST_IN_FLOATS = 0.02
_PARTS = ("inputs", "outputs", "layers")


@dataclass
class Case:
    """One run of the model. `layers` holds `sample()` of each plugin output, in graph order."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    layers: dict[str, np.ndarray] = field(default_factory=dict)
    #: None in a file of version 1, which has only `Examples.unordered`.
    orders: list[Order] | None = None
    #: That of a whole detector, whose boxes have rules of their own.
    detector: Description | None = None
    #: Whether the graph has Q/DQ nodes, whose noise has rules of its own.
    int8: bool = False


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
    return files.side_path(onnx_path, ".examples.npz")


def save(onnx_path: PathLike, examples: Examples) -> None:
    """Write the examples of the model that `onnx_path` holds now."""
    destinations.check(path_for(onnx_path), destinations.EXAMPLES)
    with files.replacing(path_for(onnx_path)) as scratch:
        write_archive(scratch, pack(onnx_path, examples, files.digest(onnx_path)))


def pack(onnx_path: PathLike, examples: Examples, digest: str) -> dict[str, np.ndarray]:
    """The arrays of an examples file, for the model with that SHA-256."""
    # Tensor names may hold any character, so they go in a manifest and the arrays are numbered.
    arrays = {}
    cases: list[dict[str, object]] = []
    for index, case in enumerate(examples.cases):
        orders = None if case.orders is None else [asdict(order) for order in case.orders]
        cases.append({**{part: list(getattr(case, part)) for part in _PARTS}, "orders": orders})
        cases[-1]["int8"] = case.int8
        if case.detector:
            cases[-1]["detector"] = case.detector.to_dict()
        for part in _PARTS:
            for position, array in enumerate(getattr(case, part).values()):
                arrays[f"{index}.{part}.{position}"] = np.asarray(array)
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise InputError("Only arrays of numbers or booleans can be saved as examples.")
    _check_size(path_for(onnx_path), sum(array.nbytes for array in arrays.values()))
    manifest = {
        "version": VERSION,
        "onnx_sha256": digest or None,
        "cases": cases,
        "unordered": list(examples.unordered),
        "target": examples.target,
        "tolerance": examples.tolerance,
    }
    text = json.dumps(manifest, default=lambda number: number.tolist())  # NumPy's scalars
    return {**arrays, "manifest": np.frombuffer(text.encode(), np.uint8)}


def load(onnx_path: PathLike) -> Examples | None:
    """The examples beside `onnx_path`, or None if there are none. Stale ones raise StaleError."""
    path = path_for(onnx_path)
    with files.locked([path]):
        if not path.exists():
            return None
        examples, wanted = read(path)
        found = files.digest(onnx_path) if wanted else ""
    if found and found != wanted:
        raise StaleError(
            f"The examples file {path} is stale: it was written for another model than "
            f"{onnx_path} holds now.",
            "Copy both files again from one export, or export again. For a file that another tool "
            f"wrote, `trt-deform rewrite {quoted(onnx_path)} -o {quoted(onnx_path)} "
            f"--inputs {quoted(path)}` makes new examples from these inputs.",
        )
    return examples


def load_if_current(onnx_path: PathLike) -> tuple[Examples | None, str]:
    """As `load`, but stale examples give None and a note for the user."""
    try:
        return load(onnx_path), ""
    except StaleError as error:
        return None, f"{error.cause} It was not used."


def read(path: Path) -> tuple[Examples, str]:
    """An examples file, and the SHA-256 of its model, which is empty if it does not say."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(entry.file_size for entry in archive.infolist()))
            return _read(path, archive)
    except InputError:
        raise
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"Cannot read the examples file {path}: {error.strerror}.") from error
    except Exception as error:  # zipfile, zlib, json and numpy have a dozen types between them
        raise_if_exhausted(error, f"Cannot read {path}")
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


def _read(path: Path, archive: zipfile.ZipFile) -> tuple[Examples, str]:
    manifest = json.loads(read_entry(archive, "manifest").tobytes())
    if manifest["version"] not in range(1, VERSION + 1):
        raise InputError(
            f"The examples file {path} has version {manifest['version']!r}; "
            f"this trt-deform reads versions 1 to {VERSION}.",
            "Use the same release of trt-deform for exporting and for building.",
        )
    tolerance = float(manifest.get("tolerance", 0))
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"its tolerance is {tolerance}")
    cases = []
    for index, stored in enumerate(manifest["cases"]):
        names = {"layers": [], **stored}
        inputs, outputs, layers = (
            {name: read_entry(archive, f"{index}.{part}.{k}") for k, name in enumerate(names[part])}
            for part in _PARTS
        )
        orders = None if stored.get("orders") is None else list(map(_order, stored["orders"]))
        detector = parse(stored["detector"], path) if "detector" in stored else None
        int8 = bool(stored.get("int8", tolerance > _MOST_IN_FLOATS))
        cases.append(Case(inputs, outputs, layers, orders, detector, int8))
    if not cases:
        raise ValueError("it has no case")
    saved = Examples(cases, list(manifest.get("unordered", ())), manifest.get("target"), tolerance)
    return saved, (manifest.get("onnx_sha256") or "").lower()


def _order(stored: Mapping[str, Any]) -> Order:
    order = Order(**stored)
    for numbers in (*order.axes.values(), *order.lists.values(), order.edge, order.spare):
        list(map(operator.index, numbers))  # raises for anything but integers
    return order
