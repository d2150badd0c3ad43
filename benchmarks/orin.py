"""Orin's L1 cache on an H100 or H200, for any kernel in a CUDA graph.

An SM divides one store between L1 and shared memory: 192 KB on Orin and 256 KB here. So each
launch is given more shared memory, until as many blocks fit as on Orin and leave no more L1.
"""

from __future__ import annotations

from ctypes import Structure, byref, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Callable

from trt_deform.library import abi
from trt_deform.system import driver

#: An Orin NX 16GB's, which also give the planner its tensor rate.
LIMITS = abi.DeviceLimits(87, 8, 1024, 65536, 163 * 1024)

_KB = 1024
_ORIN_STORE, _OWN_STORE = 192 * _KB, 256 * _KB
#: The sizes of an SM's shared memory that the driver can choose.
_ORIN_SIZES = [size * _KB for size in (0, 8, 16, 32, 64, 100, 132, 164)]
_OWN_SIZES = [*_ORIN_SIZES, 196 * _KB, 228 * _KB]
_ORIN_THREADS, _ORIN_BLOCKS = 1536, 16
_RESERVED = _KB  # by the driver, in each block
_GRAIN = 128
_KERNEL_NODE, _CAPTURE_THREAD_LOCAL = 0, 1
_STATIC_SHARED, _MOST_DYNAMIC_SHARED, _CARVE_OUT = 1, 8, 9  # of CUfunction_attribute


class _Launch(Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


def padded(shared: int, threads: int, resident: int) -> tuple[int, int]:
    """The shared memory to give a block and an SM, if `resident` blocks fit here as they are."""
    block = shared + _RESERVED
    blocks = min(resident, _ORIN_THREADS // threads, _ORIN_BLOCKS, _ORIN_SIZES[-1] // block)
    cache = _ORIN_STORE - next(size for size in _ORIN_SIZES if size >= blocks * block)
    total = min(_OWN_SIZES, key=lambda size: abs(_OWN_STORE - size - cache))
    return total // blocks // _GRAIN * _GRAIN - _RESERVED, total


def capture(stream: int, enqueue: Callable[[], bool]) -> driver.CudaGraph:
    """As `CudaGraph.capture`, but with Orin's L1."""
    graph, executable = c_void_p(), c_void_p()
    driver.call("cuStreamBeginCapture_v2", c_void_p(stream), _CAPTURE_THREAD_LOCAL)
    enqueue()
    driver.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
    _confine(graph)
    driver.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_ulonglong(0))
    driver.call("cuGraphDestroy", graph)
    return driver.CudaGraph(executable)


def _confine(graph: c_void_p) -> None:
    count = c_size_t()
    driver.call("cuGraphGetNodes", graph, None, byref(count))
    nodes = (c_void_p * count.value)()
    driver.call("cuGraphGetNodes", graph, nodes, byref(count))
    for node in map(c_void_p, nodes):
        kind, launch, static, resident = c_int(), _Launch(), c_int(), c_int()
        driver.call("cuGraphNodeGetType", node, byref(kind))
        if kind.value != _KERNEL_NODE:
            continue
        driver.call("cuGraphKernelNodeGetParams", node, byref(launch))
        function, (x, y, z) = c_void_p(launch.function), launch.block
        driver.call("cuFuncGetAttribute", byref(static), _STATIC_SHARED, function)
        most = _OWN_SIZES[-1] - _RESERVED - static.value
        driver.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, most)
        driver.call("cuFuncSetAttribute", function, _CARVE_OUT, 100)
        occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        driver.call(occupancy, byref(resident), function, x * y * z, c_size_t(launch.shared))
        shared, total = padded(launch.shared + static.value, x * y * z, resident.value)
        driver.call("cuFuncSetAttribute", function, _CARVE_OUT, 100 * total // _OWN_SIZES[-1])
        launch.shared = shared - static.value
        driver.call("cuGraphKernelNodeSetParams", node, byref(launch))
