"""A small real launch of each operator, held to the reference. It needs only the CUDA driver."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import Sequence

import numpy as np

from trt_deform import reference
from trt_deform.library import abi
from trt_deform.operators import spec_of
from trt_deform.system import driver

#: The limits on the relative error, by the type of the data.
TOLERANCES = {"float32": 1e-5, "float16": 1e-3}


def describe(op: abi.Op, arrays: Sequence[np.ndarray]) -> list[abi.Tensor]:
    """The inputs' descriptions: channels last wherever the operator takes that, as in an engine."""
    tensors = [abi.Tensor.of(array.shape, abi.TYPES[array.dtype]) for array in arrays]
    for position, tensor in enumerate(tensors):
        tensor.format = abi.HWC8
        if not op.supports([*tensors, tensors[0]], len(arrays), position):
            tensor.format = abi.LINEAR
    return tensors


def measure(library: abi.Library, name: str, dtype: str, device: int) -> float:
    """The relative error of one launch of the operator `name`; NaN if it left any output unset."""
    attributes, arrays = spec_of(name).self_test(dtype)
    op = library.create(name, {**attributes, "block_size": abi.block_size_code("default")})
    tensors = describe(op, arrays)
    stored = [_channels_last(a) if t.format == abi.HWC8 else a for a, t in zip(arrays, tensors)]
    output = op.output(tensors)
    result = np.full(output.shape, np.nan, dtype)
    if output.format == abi.HWC8:
        result = _channels_last(result)

    with driver.primary_context(device), ExitStack() as memory:
        library.check_device()
        op.configure(tensors, tensors, tensors)
        workspace = np.zeros(max(op.workspace(tensors), 1), np.uint8)
        *data, scratch, address = (_upload(a, memory) for a in (*stored, workspace, result))
        op.enqueue(tensors, data, address, scratch)
        driver.synchronize(0)
        host, size = c_void_p(result.ctypes.data), c_size_t(result.nbytes)
        driver.call("cuMemcpyDtoH_v2", host, c_uint64(address), size)

    if output.format == abi.HWC8:
        result = result[..., : output.shape[1]].transpose(0, 3, 1, 2)
    expected = reference.compute(name, arrays, attributes)
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def _channels_last(array: np.ndarray) -> np.ndarray:
    padding = [(0, 0)] * 3 + [(0, -array.shape[1] % 8)]
    return np.ascontiguousarray(np.pad(array.transpose(0, 2, 3, 1), padding))


def _upload(array: np.ndarray, memory: ExitStack) -> int:
    address, size = c_uint64(), c_size_t(array.nbytes)
    driver.call("cuMemAlloc_v2", byref(address), size)
    memory.callback(driver.call, "cuMemFree_v2", address)
    driver.call("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), size)
    return address.value
