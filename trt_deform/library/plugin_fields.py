"""TensorRT's PluginFields, made from arrays and read as arrays."""

from __future__ import annotations

import ctypes
import functools
from types import ModuleType
from typing import TYPE_CHECKING, Callable

import numpy as np

from trt_deform.errors import SetupError

if TYPE_CHECKING:
    import tensorrt

    Reader = Callable[[tensorrt.PluginField], np.ndarray]


class Fields:
    """A PluginFieldCollection, and the names and values that it only points to."""

    def __init__(self, trt: ModuleType, arrays: dict[str, np.ndarray]) -> None:
        self._fields = [
            trt.PluginField(name, array, getattr(trt.PluginFieldType, array.dtype.name.upper()))
            for name, array in arrays.items()
        ]
        self.collection = trt.PluginFieldCollection(self._fields)


class _PluginField(ctypes.Structure):
    """nvinfer1::PluginField, as NvInferRuntimePlugin.h declares it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("length", ctypes.c_int32),
    )


def _from_bindings(field: tensorrt.PluginField) -> np.ndarray:
    return np.asarray(field.data)


def _from_struct(field: tensorrt.PluginField) -> np.ndarray:
    """A pybind11 object has the address of its C++ value right after Python's own header."""
    address = ctypes.c_void_p.from_address(id(field) + object.__basicsize__).value
    struct = _PluginField.from_address(address) if address else None
    dtype = np.dtype(field.type.name.lower())
    if struct is None or (struct.type, struct.length) != (int(field.type), field.size):
        return np.empty(0, dtype)
    return np.frombuffer(ctypes.string_at(struct.data, struct.length * dtype.itemsize), dtype)


@functools.lru_cache(maxsize=None)
def reader(trt: ModuleType) -> Reader:
    """A function from a field of numbers to its values, which has been tried on known ones.

    With NumPy 2, the bindings before 10.16 give a field's first value in every place.
    """
    known = {"points": np.array([3, 6, 4], np.int32), "scales": np.array([0.5, 2], np.float32)}
    probe = Fields(trt, known)
    is_pybind = type(trt.PluginField).__name__ == "pybind11_type"
    for read in (_from_bindings, _from_struct) if is_pybind else (_from_bindings,):
        if all(np.array_equal(read(field), known[field.name]) for field in probe.collection):
            return read
    raise SetupError(
        f"The Python bindings of TensorRT {trt.__version__} give wrong values for a plugin's "
        f"attributes with NumPy {np.__version__}.",
        "Run `pip install 'numpy<2'`, or upgrade to TensorRT 10.16, or install TensorRT's headers "
        "(`sudo apt install libnvinfer-dev`) so that the plugins are registered from C++.",
    )
