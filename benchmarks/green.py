"""A part of a large GPU, to emulate the few SMs of a Jetson. Needs CUDA 12.4."""

from __future__ import annotations

import os
from ctypes import byref, c_uint, c_void_p

from trt_deform.system import driver

_SM_RESOURCE = _DEFAULT_STREAM = 1
_SM_COUNT_WORD = 24  # of a CUdevResource, after its type and 92 bytes of padding


def enter_green_context(sms: int) -> int:
    """Confine this thread, and tell the planner. Returns the count, which CUDA may round up."""
    whole, part = ((c_uint * 256)() for _ in range(2))
    description, green, context = c_void_p(), c_void_p(), c_void_p()
    driver.call("cuDeviceGetDevResource", 0, whole, _SM_RESOURCE)
    driver.call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, sms)
    driver.call("cuDevResourceGenerateDesc", byref(description), part, 1)
    driver.call("cuGreenCtxCreate", byref(green), description, 0, _DEFAULT_STREAM)
    driver.call("cuCtxFromGreenCtx", byref(context), green)
    driver.call("cuCtxSetCurrent", context)
    os.environ["TRT_DEFORM_SM_COUNT"] = str(part[_SM_COUNT_WORD])
    return int(part[_SM_COUNT_WORD])
