"""What the builder must know of an ONNX file, read where the onnx package is not installed.

Reading it also finds damage that would crash TensorRT's parser. Field numbers are onnx.proto's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Sequence

from trt_deform.errors import InputError

from .float_types import DEQUANTIZE, FLOAT16, TYPE_ATTRIBUTES, Node, mainly_fp16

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


def read(path: Path) -> Outline:
    graph = Outline([])
    with _opened(path) as model:
        _read_graph(model[7][0], set(), graph, path)
    graph.fp16 = mainly_fp16(graph.nodes, graph.types)
    return graph


def metadata(path: Path) -> dict[str, str]:
    with _opened(path) as model:
        return {_text(entry[1]): _text(entry[2]) for entry in map(_message, model[14])}


@contextmanager
def _opened(path: Path) -> Iterator[dict[int, list[Any]]]:
    """The model's fields. What goes wrong in reading them is blamed on the file."""
    data = read_bytes(path)
    try:
        model = _message(memoryview(data))
        if not model[7] or not model[8]:
            raise ValueError("it has no graph or no opset")
        yield model
    except (ValueError, TypeError, IndexError, KeyError, RecursionError) as error:
        detail = error if type(error) is ValueError else "a field cannot be read"
        raise InputError(
            f"{path} is damaged, truncated or not an ONNX file: {detail}.", _EXPORT_AGAIN
        ) from error


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number has no end")


def _message(data: memoryview) -> dict[int, list[Any]]:
    """The values of each field number: integers or views of bytes, as onnx.proto has it."""
    fields = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        value: int | memoryview
        if tag & 7 == 0:
            value, at = _varint(data, at)
        else:
            size, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            value, at = data[at : at + size], at + size
            if at > len(data):
                raise ValueError(f"it ends {at - len(data):,} bytes too soon")
        fields[tag >> 3].append(value)
    return fields


def _texts(values: list[memoryview]) -> list[str]:
    return [str(value, "utf-8") for value in values]


def _text(values: list[memoryview]) -> str:
    return "".join(_texts(values[-1:]))


def _integers(values: Sequence[int | memoryview]) -> Iterator[int]:
    """A repeated integer field, packed or not."""
    for value in values:
        if isinstance(value, int):
            yield value
            continue
        at = 0
        while at < len(value):
            number, at = _varint(value, at)
            yield number


def _read_graph(data: memoryview, outer: set[str], graph: Outline, path: Path) -> None:
    fields = _message(data)
    defined = {"", *outer}
    for value in map(_message, fields[11]):
        defined.add(_text(value[1]))
        for kind in _message(_message(value[2][0])[1][0])[1]:
            graph.types[_text(value[1])] = int(kind)
    constants = dict(_read_tensor(tensor, path) for tensor in fields[5])
    graph.types.update(constants)
    defined.update(constants)
    nodes = [_message(node) for node in fields[1]]
    defined.update(name for node in nodes for name in _texts(node[2]))
    if not outer:
        graph.outer_ops = [(_text(node[7]), _text(node[4])) for node in nodes]
    for node in nodes:
        attributes, kind = [_message(attribute) for attribute in node[5]], 0
        for attribute in attributes:
            if _text(attribute[1]) in TYPE_ATTRIBUTES and attribute[3]:
                kind = int(attribute[3][-1])
            for tensor in attribute[5]:
                _, kind = _read_tensor(tensor, path)
        outputs, inputs = tuple(_texts(node[2])), tuple(_texts(node[1]))
        graph.nodes.append(Node(_text(node[3]), _text(node[4]), outputs, inputs, kind))
        for subgraph in (part for attribute in attributes for part in attribute[6]):
            _read_graph(subgraph, defined, graph, path)
    used = [name for node in nodes for name in _texts(node[1])]
    for name in used + [_text(_message(value)[1]) for value in fields[12]]:
        if name not in defined:
            raise ValueError(f"nothing produces the tensor {name!r}")
    if not fields[12]:
        raise ValueError("it has no output")


def _read_tensor(data: memoryview, path: Path) -> tuple[str, int]:
    """Check that a constant has as many values as its shape says, and return its name and type."""
    fields = _message(data)
    name, kind = _text(fields[8]), int(fields[2][-1])
    if kind not in _ITEM_SIZES:
        return name, kind
    expected = math.prod(_integers(fields[1])) * _ITEM_SIZES[kind]
    if fields[13]:
        where = {_text(entry[1]): _text(entry[2]) for entry in map(_message, fields[13])}
        weights = path.parent / where["location"]
        if not weights.is_file() or weights.stat().st_size < int(where.get("offset", 0)) + expected:
            raise InputError(
                f"{weights}, which holds the weights of {path.name}, is missing or truncated.",
                "Copy it along with the ONNX file.",
            )
        return name, kind
    stored = sum(map(len, fields[4] + fields[9] + fields[10]))
    stored += _ITEM_SIZES[kind] * sum(1 for _ in _integers(fields[5] + fields[7] + fields[11]))
    if stored != expected:
        raise ValueError(f"the constant {name!r} has {stored:,} bytes instead of {expected:,}")
    return name, kind
