"""Reading and editing protobuf's wire format, for boards on which onnx cannot be installed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence, Union

Bytes = Union[bytes, memoryview]
#: The values of each field number: integers, or views of bytes.
Fields = Dict[int, List[Any]]
#: Gives a field's new contents, or None to remove the field.
Edit = Callable[[memoryview], Optional[Bytes]]
#: What reading a damaged message raises.
DAMAGE = (ValueError, TypeError, IndexError, KeyError, RecursionError)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number has no end")


def _entries(data: memoryview) -> Iterator[tuple[int, Any, int]]:
    """Each field's tag, its value, and where it ends."""
    at = 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        value: int | memoryview
        if tag & 7 == 0:
            value, at = _read_varint(data, at)
        else:
            size, at = _read_varint(data, at) if tag & 7 == 2 else ({1: 8, 5: 4}[tag & 7], at)
            value, at = data[at : at + size], at + size
            if at > len(data):
                raise ValueError(f"it ends {at - len(data):,} bytes too soon")
        yield tag, value, at


def message(data: memoryview) -> Fields:
    fields = defaultdict(list)
    for tag, value, _ in _entries(data):
        fields[tag >> 3].append(value)
    return fields


def texts(values: list[memoryview]) -> list[str]:
    return [str(value, "utf-8") for value in values]


def text(values: list[memoryview]) -> str:
    return "".join(texts(values[-1:]))


def integers(values: Sequence[int | memoryview]) -> Iterator[int]:
    """A repeated integer field, packed or not, as unsigned numbers."""
    for value in values:
        if isinstance(value, int):
            yield value
            continue
        at = 0
        while at < len(value):
            number, at = _read_varint(value, at)
            yield number


def edited(edits: Mapping[int, Edit], data: memoryview) -> Bytes:
    """The message with the fields of these numbers edited: `data` itself, if none changes."""
    parts: list[Bytes] = []
    start = copied = 0
    for tag, old, end in _entries(data):
        if tag & 7 == 2 and tag >> 3 in edits and (new := edits[tag >> 3](old)) is not old:
            parts.append(data[copied:start])
            if new is not None:
                parts += [varint(tag), varint(len(new)), new]
            copied = end
        start = end
    return b"".join([*parts, data[copied:]]) if parts else data


def field(number: int, *values: Bytes | str | int) -> bytes:
    """The field `number`, once for each value."""
    parts: list[Bytes] = []
    for value in values:
        if isinstance(value, int):
            parts += [varint(number << 3), varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [varint(number << 3 | 2), varint(len(data)), data]
    return b"".join(parts)


def varint(number: int) -> bytes:
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])
