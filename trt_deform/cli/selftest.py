"""A small real launch of each operator, held to the reference. It needs only the CUDA driver."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from trt_deform import reference
from trt_deform.library import abi, layouts
from trt_deform.operators import spec_of
from trt_deform.system import driver

#: The limits on the relative error, by the type of the data.
TOLERANCES = {"float32": 1e-5, "float16": 1e-3}


def measure(library: abi.Library, name: str, dtype: str, device: int) -> float:
    """The relative error of the worst output of one launch; NaN if it left any float unset."""
    attributes, arrays = spec_of(name).self_test(dtype)
    op = library.create(name, {**attributes, "block_size": abi.block_size_code("default")})
    tensors = layouts.describe(op, arrays)
    stored = [layouts.to_memory(array, tensor.format) for array, tensor in zip(arrays, tensors)]
    outputs = op.outputs(tensors)
    results = list(map(_unset, outputs))

    with driver.primary_context(device), ExitStack() as memory:
        library.check_device()
        op.configure(tensors, tensors, tensors)
        workspace = np.zeros(max(op.workspace(tensors), 1), np.uint8)
        *addresses, scratch = (_upload(a, memory) for a in (*stored, *results, workspace))
        op.run(tensors, outputs, addresses, scratch)
        driver.synchronize(0)
        for result, address in zip(results, addresses[len(stored) :]):
            host, size = c_void_p(result.ctypes.data), c_size_t(result.nbytes)
            driver.call("cuMemcpyDtoH_v2", host, c_uint64(address), size)

    expected, errors = reference.compute(name, arrays, attributes), []
    for output, result, right in zip(outputs, results, expected if outputs[1:] else [expected]):
        result = layouts.from_memory(result, output.format)[:, : output.shape[1]]
        errors.append(np.linalg.norm(result - right) / np.linalg.norm(right))
    return float(np.max(errors))


def _unset(output: abi.Tensor) -> np.ndarray:
    dtype = abi.DTYPES[output.type]
    value = np.nan if dtype.kind == "f" else np.iinfo(dtype).min
    return layouts.to_memory(np.full(output.shape, value, dtype), output.format)


def _upload(array: np.ndarray, memory: ExitStack) -> int:
    address, size = c_uint64(), c_size_t(array.nbytes)
    driver.call("cuMemAlloc_v2", byref(address), size)
    memory.callback(driver.call, "cuMemFree_v2", address)
    driver.call("cuMemcpyHtoD_v2", address, c_void_p(array.ctypes.data), size)
    return address.value
