"""What the builder must know of an ONNX file, read where the onnx package is not installed.

Reading it also finds damage that would crash TensorRT's parser. Field numbers are onnx.proto's.
"""

from __future__ import annotations

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

import numpy as np

from trt_deform.errors import InputError

from .float_types import DEQUANTIZE, FLOAT16, TYPE_ATTRIBUTES, Node, mainly_fp16
from .protobuf import DAMAGE, Fields, integers, message, text, texts

MAX_BYTES = (2 << 30) - 1  # protobuf's own limit; larger models keep their weights in other files
_ITEM_SIZES = {1: 4, 2: 1, 3: 1, 4: 2, 5: 2, 6: 4, 7: 8, 9: 1, 10: 2, 11: 8, 12: 4, 13: 8, 16: 2}
_EXPORT_AGAIN = "Copy the file again, or export the model again."


@dataclass
class Outline:
    """The nodes in order, those of subgraphs too, and whether they compute mainly in FP16."""

    nodes: list[Node]
    fp16: bool = False
    #: The types of its inputs and constants, by name.
    types: dict[str, int] = field(default_factory=dict)
    #: The domain and the op of the main graph's nodes alone, which TensorRT's parser numbers.
    outer_ops: list[tuple[str, str]] = field(default_factory=list)

    @property
    def has_fp16(self) -> bool:
        """Whether any tensor is FP16."""
        return FLOAT16 in {*self.types.values(), *(node.result_type for node in self.nodes)}

    @property
    def int8(self) -> bool:
        """Whether it has Q/DQ nodes."""
        return any(node.op == DEQUANTIZE for node in self.nodes)


def read_bytes(path: Path) -> bytes:
    """The file's contents, unless it plainly is no ONNX file."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise InputError(
                f"{path} has {size:,} bytes; the limit for an ONNX file is {MAX_BYTES:,}.",
                "Save the model with its weights as external data.",
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "Name an ONNX file.") from error
    if not data:
        raise InputError(f"The ONNX file {path} is empty.", _EXPORT_AGAIN)
    if data[1:4] == b"trt":
        raise InputError(f"{path} is a TensorRT engine, not an ONNX file.", "Name the ONNX file.")
    if data.startswith(b"PK"):
        raise InputError(
            f"{path} is a zip archive, such as a PyTorch checkpoint, not an ONNX file.",
            "Make the ONNX file with `trt-deform export`.",
        )
    return data


def read(path: Path, data: bytes | None = None) -> Outline:
    """Of the file, or of `data` in its place."""
    graph = Outline([])
    with _opened(path, data) as model:
        _read_graph(model[7][0], set(), graph, path)
    graph.fp16 = mainly_fp16(graph.nodes, graph.types)
    return graph


def metadata(path: Path) -> dict[str, str]:
    with _opened(path) as model:
        return {text(entry[1]): text(entry[2]) for entry in map(message, model[14])}


def input_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Those that the graph declares, with -1 for a dynamic axis."""
    shapes = {}
    with _opened(path) as model:
        for value in map(message, message(model[7][0])[11]):
            for shape in map(message, message(message(value[2][0])[1][0])[2]):
                sizes = (message(axis)[1] or [-1] for axis in shape[1])
                shapes[text(value[1])] = tuple(int(size[-1]) for size in sizes)
    return shapes


@contextmanager
def _opened(path: Path, data: bytes | None = None) -> Iterator[Fields]:
    """The model's fields. What goes wrong in reading them is blamed on the file."""
    data = data or read_bytes(path)
    try:
        model = message(memoryview(data))
        if not model[7] or not model[8]:
            raise ValueError("it has no graph or no opset")
        yield model
    except DAMAGE as error:
        detail = error if type(error) is ValueError else "a field cannot be read"
        raise InputError(
            f"{path} is damaged, truncated or not an ONNX file: {detail}.", _EXPORT_AGAIN
        ) from error


def _read_graph(data: memoryview, outer: set[str], graph: Outline, path: Path) -> None:
    fields = message(data)
    inputs = declared_types(fields[11])
    graph.types.update(inputs)
    defined = {"", *outer, *inputs}
    constants = dict(_read_tensor(tensor, path) for tensor in fields[5])
    graph.types.update(constants)
    defined.update(constants)
    nodes = [message(node) for node in fields[1]]
    defined.update(name for node in nodes for name in texts(node[2]))
    if not outer:
        graph.outer_ops = [(text(node[7]), text(node[4])) for node in nodes]
    for node in nodes:
        graph.nodes.append(read_node(node, path, nested=bool(outer)))
        for subgraph in subgraphs(node):
            _read_graph(subgraph, defined, graph, path)
    used = [name for node in nodes for name in texts(node[1])]
    for name in used + [text(message(value)[1]) for value in fields[12]]:
        if name not in defined:
            raise ValueError(f"nothing produces the tensor {name!r}")
    if not fields[12]:
        raise ValueError("it has no output")


def declared_types(values: list[memoryview]) -> dict[str, int]:
    """The element type of each of a graph's inputs or outputs, or 0 where it is not said."""
    return {
        text(value[1]): int([0, *message(message(value[2][0])[1][0])[1]][-1])
        for value in map(message, values)
    }


def read_node(node: Fields, path: Path, nested: bool = False) -> Node:
    kind = 0
    for attribute in map(message, node[5]):
        if text(attribute[1]) in TYPE_ATTRIBUTES and attribute[3]:
            kind = int(attribute[3][-1])
        for tensor in attribute[5]:
            _, kind = _read_tensor(tensor, path)
    outputs, inputs = tuple(texts(node[2])), tuple(texts(node[1]))
    attributes = dict(map(_read_attribute, node[5]))
    return Node(text(node[3]), text(node[4]), outputs, inputs, kind, nested, attributes)


def _read_attribute(data: memoryview) -> tuple[str, object]:
    fields = message(data)
    if fields[4]:  # another project's plugin may keep any bytes there
        return text(fields[1]), str(fields[4][-1], "utf-8", "replace")
    numbers: list[float] = [n - (n >> 63 << 64) for n in integers(fields[3] + fields[8])]
    numbers += np.frombuffer(b"".join(fields[2] + fields[7]), "<f4").tolist()
    if fields[20] in ([1], [2]):  # FLOAT or INT, whose value some writers leave out if it is 0
        return text(fields[1]), [0, *numbers][-1]
    return text(fields[1]), numbers


def subgraphs(node: Fields) -> list[memoryview]:
    return [part for attribute in map(message, node[5]) for part in attribute[6]]


def floats(tensor: Fields, path: Path) -> np.ndarray:
    """The values of an FP32 constant of the file `path`, which has been read, in one row."""
    if not tensor[13]:
        return np.frombuffer(b"".join(tensor[9] or tensor[4]), "<f4")
    weights, offset = _location(tensor, path)
    return np.fromfile(weights, "<f4", math.prod(integers(tensor[1])), offset=offset)


def _location(tensor: Fields, path: Path) -> tuple[Path, int]:
    """The file that holds a constant's external data, and where in it they start."""
    where = {text(entry[1]): text(entry[2]) for entry in map(message, tensor[13])}
    if (offset := int(where.get("offset", 0))) < 0:
        raise ValueError(f"the constant {text(tensor[8])!r} has the offset {offset}")
    return path.parent / where["location"], offset


def _read_tensor(data: memoryview, path: Path) -> tuple[str, int]:
    """Check that a constant has as many values as its shape says, and return its name and type."""
    fields = message(data)
    name, kind = text(fields[8]), int(fields[2][-1])
    if kind not in _ITEM_SIZES:
        return name, kind
    expected = math.prod(integers(fields[1])) * _ITEM_SIZES[kind]
    if fields[13]:
        weights, offset = _location(fields, path)
        # Path.is_file would raise for a name that is too long, or a folder that is closed to us.
        if not os.path.isfile(weights) or weights.stat().st_size < offset + expected:
            raise InputError(
                f"{weights}, which holds the weights of {path.name}, is missing or truncated.",
                "Copy it along with the ONNX file.",
            )
        return name, kind
    stored = sum(map(len, fields[4] + fields[9] + fields[10]))
    stored += _ITEM_SIZES[kind] * sum(1 for _ in integers(fields[5] + fields[7] + fields[11]))
    if stored != expected:
        raise ValueError(f"the constant {name!r} has {stored:,} bytes instead of {expected:,}")
    return name, kind
