"""The frame plugin's work in CV-CUDA 0.19: convert NV12, resize, and then scale into planes.

Its one fused operator does not antialias, so it serves only for the last step. Each chain is a
peer of its own, and writes into tensors that were allocated beforehand.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Callable, Iterator

import cvcuda
import numpy as np

from trt_deform.operators import nodes
from trt_deform.operators.frame import PIXEL_FORMATS, Layout, Preprocess

from .detector_workloads import layout
from .gpu import ExactBuffer, new_stream, time_loop
from .peer import Candidate
from .workloads import Workload

_LINEAR = cvcuda.Interp.LINEAR
_RESIZERS: dict[str, Callable[..., object]] = {
    "hq_resize": lambda to, source, stream: cvcuda.hq_resize_into(
        to, source, antialias=True, interpolation=_LINEAR, stream=stream
    ),
    "pillowresize": lambda to, source, stream: cvcuda.pillowresize_into(
        to, source, cvcuda.Format.RGB8, _LINEAR, stream=stream
    ),
    "tvresize": lambda to, source, stream: cvcuda.tvresize_into(
        to, source, _LINEAR, antialias=True, stream=stream
    ),
}


class _Array:
    """An array on the GPU, and CV-CUDA's view of it."""

    def __init__(self, values: np.ndarray, axes: str) -> None:
        self.buffer = ExactBuffer.of(values)
        self.read = partial(self.buffer.read, values.shape, values.dtype)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": values.shape,
            "typestr": values.dtype.str,
            "data": (self.buffer.address, False),
        }
        self.tensor = cvcuda.as_tensor(self, axes)


def chain(resizer: str, fused: bool, case: Workload, _: Path) -> Iterator[Candidate]:
    """For batches of RGB or NV12 frames with no padding. One frame would time Python's calls."""
    if case.op != nodes.FRAME or len(case.inputs[0]) == 1:
        return
    spec, (words, layouts) = Preprocess.of(case.attributes), case.inputs
    batch, own = len(words), Layout(*layouts[0].tolist())
    format = PIXEL_FORMATS[own.format]
    if format not in ("rgb", "nv12-bt601") or own != layout(own.height, own.width, format):
        return
    channels, (height, width) = 3 if format == "rgb" else 1, spec.size
    source = _Array(words.view(np.uint8).reshape(batch, -1, own.width, channels), "NHWC")
    rgb = source if format == "rgb" else _Array(np.zeros((batch, *own[:2], 3), np.uint8), "NHWC")
    small = _Array(np.zeros((batch, height, width, 3), np.uint8), "NHWC")
    planes = _Array(np.zeros((batch, 3, height, width), np.uint8), "NCHW")
    image = _Array(np.full((batch, 3, height, width), np.nan, np.float16), "NCHW")
    handle = new_stream()
    stream, scale, bias = cvcuda.as_stream(handle), spec.scale[0], spec.bias[0]

    def launch() -> None:
        if rgb is not source:
            code = cvcuda.ColorConversion.YUV2RGB_NV12
            cvcuda.cvtcolor_into(rgb.tensor, source.tensor, code, stream=stream)
        _RESIZERS[resizer](small.tensor, rgb.tensor, stream)
        if fused:
            cvcuda.resize_crop_convert_reformat_into(
                image.tensor,
                small.tensor,
                (width, height),
                cvcuda.Interp.NEAREST,
                (0, 0),
                scale=scale,
                offset=bias,
                stream=stream,
            )
        else:
            cvcuda.reformat_into(planes.tensor, small.tensor, stream=stream)
            cvcuda.convertto_into(image.tensor, planes.tensor, scale, bias, stream=stream)

    yield Candidate(partial(time_loop, launch, handle), image.read)


PEERS = {
    f"CV-CUDA {resizer}{' fused' * fused}": partial(chain, resizer, fused)
    for resizer in _RESIZERS
    for fused in (True, False)
}
