"""Offloading large weights to a temporary file, so that a copy of a model costs almost no memory.

A conversion holds several models at once, and protobuf can neither share bytes between them nor
free part of one. Within `enabled()` a large initializer therefore has no data, and its
`external_data` gives its place in that file. It keeps its `data_location`, so that it is saved as
the same bytes as if it had never been offloaded.
"""

from __future__ import annotations

import copy
import hashlib
import math
import mmap
import tempfile
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: In bytes. At least `weights.LARGE` elements, since an editor reads them through `weights`.
SMALLEST = 1 << 16
FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
_ALIGNMENT = 64


class _Store:
    """A file that only grows, and holds equal weights once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._maps: list[mmap.mmap] = []
        self._by_digest: dict[bytes, int] = {}
        #: By id, with their offsets. Holding the arrays keeps their ids from being used again.
        self._views: dict[int, tuple[np.ndarray, int]] = {}

    def add(self, tensor: onnx.TensorProto, values: np.ndarray) -> None:
        """Point `tensor` at `values`, which are written unless the file has them."""
        offset = self._views[id(values)][1] if id(values) in self._views else self._write(values)
        place = {"location": self.path.name, "offset": offset, "length": values.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))

    def _write(self, values: np.ndarray) -> int:
        data = np.ascontiguousarray(values).data
        digest = hashlib.sha256(data).digest()
        if digest not in self._by_digest:
            with open(self.path, "ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._by_digest[digest] = file.tell()
                file.write(data)
        return self._by_digest[digest]

    def view(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Read-only, and in memory only from its use until the next `release`."""
        offset, length = _place(tensor)
        if not self._maps or len(self._maps[-1]) < offset + length:
            with open(self.path, "rb") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        values = np.frombuffer(self._maps[-1], dtype, math.prod(tensor.dims), offset)
        values = values.reshape(tuple(tensor.dims))
        self._views[id(values)] = values, offset
        return values

    def release(self) -> None:
        for pages in self._maps:
            pages.madvise(mmap.MADV_DONTNEED)


_STORE: ContextVar[_Store | None] = ContextVar("store", default=None)


@contextmanager
def enabled() -> Iterator[None]:
    """Models that are made in the block have offloaded weights, and are of no use after it."""
    with tempfile.TemporaryDirectory(prefix="trt-deform-") as name:
        # No file that a user gives can name this one.
        token = _STORE.set(_Store(Path(name, f"{Path(name).name}.data")))
        try:
            yield
        finally:
            _STORE.reset(token)


def is_offloaded(tensor: onnx.TensorProto) -> bool:
    store = _STORE.get()
    return store is not None and any(e.value == store.path.name for e in tensor.external_data)


def size(tensor: onnx.TensorProto) -> int:
    """The length of the tensor's raw data."""
    return _place(tensor)[1] if is_offloaded(tensor) else len(tensor.raw_data)


def with_data(tensor: onnx.TensorProto) -> onnx.TensorProto:
    """An offloaded tensor's copy that holds its data; any other tensor as it is."""
    if not is_offloaded(tensor):
        return tensor
    result = copy.deepcopy(tensor)
    result.ClearField("external_data")
    result.raw_data = array(tensor).tobytes()
    return result


def array(tensor: onnx.TensorProto) -> np.ndarray:
    """The values of any tensor, offloaded or not."""
    store = _STORE.get()
    if store is None or not is_offloaded(tensor):
        return numpy_helper.to_array(tensor)
    store.release()
    return store.view(tensor)


def fill(tensor: onnx.TensorProto, values: np.ndarray) -> None:
    """Give `values` to a tensor that has their type and shape; large ones are offloaded."""
    store = _STORE.get()
    if store is None or not _is_large(tensor, values.nbytes):
        tensor.raw_data = values.tobytes()
        return
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    store.add(tensor, values)
    store.release()


def move_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """Offload the weights. The result takes the place of `model`, which must not be used again."""
    if _STORE.get() is None:
        return model
    outputs = {info.name for info in model.graph.output}
    for tensor in model.graph.initializer:
        if tensor.name not in outputs and _is_large(tensor, len(data := tensor.raw_data)):
            fill(tensor, np.frombuffer(data, np.uint8))
    return copy.deepcopy(model)  # protobuf frees memory only with a whole message


def _is_large(tensor: onnx.TensorProto, length: int) -> bool:
    return length >= SMALLEST and tensor.data_type in FLOATS


def _place(tensor: onnx.TensorProto) -> tuple[int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return int(entries["offset"]), int(entries["length"])
