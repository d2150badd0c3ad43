"""The inputs and PyTorch's outputs that the exporter saves beside an ONNX file."""

from __future__ import annotations

import json
import math
import operator
import zipfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from trt_deform import files
from trt_deform.errors import InputError, StaleError, raise_if_exhausted
from trt_deform.files import PathLike, quoted
from trt_deform.operators.frame import Layout

from . import destinations, frames
from .arrays import read_entry, write_archive
from .detector import INPUT, LAYOUT, Description, parse
from .orders import Order, along_axis_1

VERSION = 2
MAX_BYTES = 4 << 30
SAMPLE_SIZE = 4096
#: A file that does not say whether its graph is INT8 has a larger tolerance only if it is.
_MOST_IN_FLOATS = 0.02
_PARTS = ("inputs", "outputs", "layers")


@dataclass
class Case:
    """One run of the model: its inputs, and the outputs that an engine must give for them.

    Example:
        >>> Case({"x": np.ones((1, 3), np.float32)}, {"y": np.zeros((1, 2), np.float32)})
    """

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    #: `sample()` of each plugin node's output, in graph order.
    layers: dict[str, np.ndarray] = field(default_factory=dict)
    #: The rows that rounding may reorder. None if that was not recorded.
    orders: list[Order] | None = None
    #: That of a whole detector, whose boxes have rules of their own.
    detector: Description | None = None
    #: Whether the graph has Q/DQ nodes, whose noise has rules of its own.
    int8: bool = False
    #: The limit in FP16 for a whole detector that has a query for each rank; 0 for any other.
    fp16_tolerance: float = 0.0


@dataclass
class Examples:
    """The contents of an examples file: the user's example, then other shapes."""

    cases: list[Case]
    #: Outputs whose rows along axis 1 follow a top-k, as older files and callers of `save` name
    #: them. Reading and saving turn these into the `orders` of each case that has none.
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
    """The examples file that belongs to an ONNX file: `m.onnx.examples.npz` for `m.onnx`."""
    return files.side_path(onnx_path, ".examples.npz")


def save(onnx_path: PathLike, examples: Examples) -> None:
    """Write the examples file of a model, for `verify` to check engines against.

    Args:
        onnx_path: the model. The file records its checksum, so write the model first.
        examples: the cases to save. Their arrays must hold numbers or booleans.

    Example:
        >>> save("m.onnx", Examples([Case({"x": x}, {"y": y})]))
    """
    destinations.check(path_for(onnx_path), destinations.EXAMPLES)
    with files.replacing(path_for(onnx_path)) as scratch:
        write_archive(scratch, pack(onnx_path, examples, files.digest(onnx_path)))


def pack(onnx_path: PathLike, examples: Examples, digest: str) -> dict[str, np.ndarray]:
    """The arrays of an examples file, for the model with that SHA-256."""
    # Tensor names may hold any character, so they go in a manifest and the arrays are numbered.
    arrays = {}
    cases: list[dict[str, object]] = []
    for index, case in enumerate(_with_orders(examples.cases, examples.unordered)):
        orders = None if case.orders is None else [asdict(order) for order in case.orders]
        parts = {part: list(getattr(case, part).items()) for part in _PARTS}
        parts["inputs"] = _pictures(case) or parts["inputs"]
        cases.append({part: [name for name, _ in parts[part]] for part in _PARTS})
        cases[-1].update(orders=orders, int8=case.int8, fp16_tolerance=case.fp16_tolerance)
        if case.detector:
            cases[-1]["detector"] = case.detector.to_dict()
        for part in _PARTS:
            for position, (_, array) in enumerate(parts[part]):
                arrays[f"{index}.{part}.{position}"] = np.asarray(array)
    if any(array.dtype.kind not in "biuf" for array in arrays.values()):
        raise InputError("Only arrays of numbers or booleans can be saved as examples.")
    _check_size(path_for(onnx_path), sum(array.nbytes for array in arrays.values()))
    manifest = {
        "version": VERSION,
        "onnx_sha256": digest or None,
        "cases": cases,
        "target": examples.target,
        "tolerance": examples.tolerance,
    }
    text = json.dumps(manifest, default=lambda number: number.tolist())  # NumPy's scalars
    return {**arrays, "manifest": np.frombuffer(text.encode(), np.uint8)}


def _pictures(case: Case) -> list[tuple[str, np.ndarray]]:
    """A packed batch as an array [1, H, W, 3] for each frame, if packing those gives it back."""
    if not (case.detector and case.detector.packed and case.inputs.keys() == {INPUT, LAYOUT}):
        return []
    size, layouts = case.inputs[INPUT][0].nbytes, case.inputs[LAYOUT].tolist()
    if not all(Layout(*layout).lies_within(size) for layout in layouts):
        return []
    pictures = frames.frames_in(case.inputs)
    again = frames.inputs_for(pictures, case.detector)
    same = all(np.array_equal(again[name], array) for name, array in case.inputs.items())
    return [(INPUT, picture[None]) for picture in pictures if same]


def load(onnx_path: PathLike) -> Examples | None:
    """Read the examples file of a model.

    Args:
        onnx_path: the model, not the examples file itself.

    Returns:
        The examples, or None if there is no such file.

    Raises:
        StaleError: if the file was written for another model than `onnx_path` holds now.

    Example:
        >>> inputs = load("m.onnx").cases[0].inputs
    """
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
    tolerance = _tolerance(manifest, "tolerance")
    cases = []
    for index, stored in enumerate(manifest["cases"]):
        names = {"layers": [], **stored}
        arrays = {
            part: [read_entry(archive, f"{index}.{part}.{k}") for k in range(len(names[part]))]
            for part in _PARTS
        }
        inputs, outputs, layers = (dict(zip(names[part], arrays[part])) for part in _PARTS)
        orders = None if stored.get("orders") is None else list(map(_order, stored["orders"]))
        detector = parse(stored["detector"], path) if "detector" in stored else None
        if detector and detector.packed and LAYOUT not in inputs:
            inputs = frames.inputs_for([x for batch in arrays["inputs"] for x in batch], detector)
        int8 = bool(stored.get("int8", tolerance > _MOST_IN_FLOATS))
        in_fp16 = _tolerance(stored, "fp16_tolerance")
        cases.append(Case(inputs, outputs, layers, orders, detector, int8, in_fp16))
    if not cases:
        raise ValueError("it has no case")
    unordered = list(manifest.get("unordered", ()))
    saved = Examples(_with_orders(cases, unordered), unordered, manifest.get("target"), tolerance)
    return saved, (manifest.get("onnx_sha256") or "").lower()


def _tolerance(stored: Mapping[str, Any], key: str) -> float:
    if not 0 <= (tolerance := float(stored.get(key, 0))) < math.inf:
        raise ValueError(f"its {key} is {tolerance}")
    return tolerance


def _with_orders(cases: Sequence[Case], unordered: Sequence[str]) -> list[Case]:
    return [
        replace(case, orders=along_axis_1(case.outputs, unordered))
        if unordered and case.orders is None
        else case
        for case in cases
    ]


def _order(stored: Mapping[str, Any]) -> Order:
    order = Order(**stored)
    for numbers in (*order.axes.values(), *order.lists.values(), order.edge, order.spare):
        list(map(operator.index, numbers))  # raises for anything but integers
    return order
