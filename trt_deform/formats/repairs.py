"""Respelling what TensorRT's parser misreads or refuses in a valid ONNX file, without onnx.

The result is for that parser alone: it need not be valid ONNX. Field numbers are onnx.proto's.
"""

from __future__ import annotations

import string
import struct
from functools import partial
from typing import Callable

from .protobuf import DAMAGE, Bytes, edited, field, message, text, varint


def _lower_case(equation: str) -> str:
    """The same Einsum equation in lower-case letters, if there are enough of them."""
    letters = sorted(set(equation) & set(string.ascii_letters))
    if equation == equation.lower() or len(letters) > len(string.ascii_lowercase):
        return equation
    # An implicit output is in the letters' order, so keep that.
    return equation.translate(dict(zip(map(ord, letters), string.ascii_lowercase)))


def _unless_none(reduction: str) -> str | None:
    return None if reduction == "none" else reduction


#: op: a text attribute, and what gives its value as the parser reads it, or None to leave it out.
RESPELLINGS: dict[str, tuple[str, Callable[[str], str | None]]] = {
    "Einsum": ("equation", _lower_case),
    # The parser knows the names of opset 16 only, and takes any other for "nearest".
    "GridSample": ("mode", lambda mode: {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)),
    "ScatterND": ("reduction", _unless_none),
}
#: ONNX's defaults, where the parser has others. Its five digits of Selu's cost 3e-5 a layer.
DEFAULTS: dict[str, dict[str, float]] = {
    "RoiAlign": {"sampling_ratio": 0},
    "Selu": {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    "Trilu": {"upper": 1},
}


def repaired(data: bytes) -> bytes:
    """The model `data` as TensorRT must be given it: the same object, if that needs no change."""
    view = memoryview(data)
    try:
        result = edited({7: _graph, 25: partial(edited, {7: _node})}, view)
    except DAMAGE:
        return data  # `onnx_file.read` names the damage
    return data if result is view else bytes(result)


def _graph(data: memoryview) -> Bytes:
    return edited({1: _node}, data)


def _node(data: memoryview) -> Bytes:
    fields = message(data)
    op = text(fields[4]) if text(fields[7]) in ("", "ai.onnx") else ""
    node = edited({5: partial(_attribute, op)}, data)
    for name, value in DEFAULTS.get(op, {}).items():
        if all(text(message(attribute)[1]) != name for attribute in fields[5]):
            node = bytes(node) + field(5, field(1, name) + _number(value))
    return node


def _number(value: float) -> bytes:
    """An attribute's fields for its value and its type: i and INT, or f and FLOAT."""
    if isinstance(value, int):
        return field(3, value) + field(20, 2)
    return varint(2 << 3 | 5) + struct.pack("<f", value) + field(20, 1)


def _attribute(op: str, data: memoryview) -> Bytes | None:
    if op in RESPELLINGS:
        fields, (name, respell) = message(data), RESPELLINGS[op]
        old = text(fields[4])
        if text(fields[1]) == name and (new := respell(old)) != old:
            return None if new is None else edited({4: lambda _: new.encode()}, data)
    return edited({6: _graph}, data)
