"""The mask kernels' part of the C ABI."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_float, c_int32, c_int64, c_void_p

import numpy as np

from trt_deform.errors import SetupError
from trt_deform.formats.detector import Description

from . import abi

_PAIR = c_int32 * 2


class Masks(ctypes.Structure):
    """TdMasks: the arguments for one frame's masks."""

    _fields_ = (
        ("size", _PAIR),
        ("fit", _PAIR),
        ("resize", c_int32),
        ("round_down", _PAIR),
        ("grid", _PAIR),
        ("nearest", c_int32),
        ("crop", c_int32),
        ("bias", c_float),
        ("frame", _PAIR),
        ("pixels", _PAIR),
        ("threshold", c_float),
        ("most", c_int32),
        ("prototype_type", c_int32),
        ("channels", c_int32),
        ("cells", _PAIR),
        ("prototypes", c_void_p),
        ("coefficients", c_void_p),
        ("boxes", c_void_p),
        ("scores", c_void_p),
        ("count", c_void_p),
        ("windows", c_void_p),
        ("words", c_void_p),
        ("word_capacity", c_int64),
        ("workspace", c_void_p),
    )

    @classmethod
    def of(cls, config: Description, shape: tuple[int, ...], dtype: np.dtype) -> Masks:
        """What is the same for every frame. `shape` and `dtype` are those of its prototypes."""
        frame, steps = config.preprocess, config.masks
        assert steps
        return cls(
            size=frame.size,
            fit=frame.fit,
            resize=frame.resize,
            round_down=frame.round_down,
            grid=steps.grid or (0, 0),
            nearest=steps.nearest,
            crop=steps.crop,
            bias=steps.bias,
            prototype_type=abi.TYPES.get(dtype, abi.OTHER_TYPE),
            channels=shape[0],
            cells=shape[1:],
        )

    def workspace_bytes(self, library: abi.Library) -> int:
        if not hasattr(library.dll, "td_masks"):
            raise SetupError(
                f"The plugin library {library.path} is from an earlier release, and cannot make "
                "masks.",
                "Make it again with `trt-deform plugins`.",
            )
        size = c_int64()
        library.check(library.dll.td_masks_workspace(byref(self), byref(size)))
        return size.value

    def enqueue(self, library: abi.Library, stream: int) -> None:
        library.check(library.dll.td_masks(byref(self), c_void_p(stream)))
