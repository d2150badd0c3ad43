"""Respelling what TensorRT's parser misreads or refuses in a valid ONNX file, without onnx.

The result is for that parser alone: it need not be valid ONNX. Field numbers are onnx.proto's.
"""

from __future__ import annotations

import string
import struct
from functools import partial
from typing import Callable, Mapping, Optional

from .onnx_file import _message, _text, _varint

#: Gives a field's new contents, or None to remove the field.
_Edit = Callable[[memoryview], Optional["bytes | memoryview"]]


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
        result = _edited({7: _graph, 25: partial(_edited, {7: _node})}, view)
    except (ValueError, TypeError, IndexError, KeyError, RecursionError):
        return data  # `onnx_file.read` names the damage
    return data if result is view else bytes(result)


def _graph(data: memoryview) -> bytes | memoryview:
    return _edited({1: _node}, data)


def _node(data: memoryview) -> bytes | memoryview:
    fields = _message(data)
    op = _text(fields[4]) if _text(fields[7]) in ("", "ai.onnx") else ""
    node = _edited({5: partial(_attribute, op)}, data)
    for name, value in DEFAULTS.get(op, {}).items():
        if all(_text(_message(attribute)[1]) != name for attribute in fields[5]):
            node = bytes(node) + _field(5, _field(1, name.encode()) + _number(value))
    return node


def _number(value: float) -> bytes:
    """An attribute's fields for its value and its type: i and INT, or f and FLOAT."""
    kind = _encoded(20 << 3)
    if isinstance(value, int):
        return _encoded(3 << 3) + _encoded(value) + kind + _encoded(2)
    return _encoded(2 << 3 | 5) + struct.pack("<f", value) + kind + _encoded(1)


def _attribute(op: str, data: memoryview) -> bytes | memoryview | None:
    if op in RESPELLINGS:
        fields, (name, respell) = _message(data), RESPELLINGS[op]
        old = _text(fields[4])
        if _text(fields[1]) == name and (new := respell(old)) != old:
            return None if new is None else _edited({4: lambda _: new.encode()}, data)
    return _edited({6: _graph}, data)


def _edited(edits: Mapping[int, _Edit], data: memoryview) -> bytes | memoryview:
    """The message with the fields of these numbers edited: `data` itself, if none changes."""
    parts: list[bytes | memoryview] = []
    at = copied = 0
    while at < len(data):
        start = at
        tag, at = _varint(data, at)
        if tag & 7 == 0:
            _, at = _varint(data, at)
            continue
        size, at = _varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
        old, at = data[at : at + size], at + size
        if at > len(data):
            raise ValueError("it ends too soon")
        if tag & 7 == 2 and tag >> 3 in edits and (new := edits[tag >> 3](old)) is not old:
            parts.append(data[copied:start])
            if new is not None:
                parts += [_encoded(tag), _encoded(len(new)), new]
            copied = at
    return b"".join([*parts, data[copied:]]) if parts else data


def _field(number: int, contents: bytes) -> bytes:
    return _encoded(number << 3 | 2) + _encoded(len(contents)) + contents


def _encoded(number: int) -> bytes:
    return (
        bytes([number & 0x7F | 0x80]) + _encoded(number >> 7) if number > 0x7F else bytes([number])
    )
