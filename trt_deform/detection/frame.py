"""A camera's or a decoder's picture, as it lies in the host's or the GPU's memory."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from trt_deform.errors import InputError
from trt_deform.formats.shapes import Shape, spell
from trt_deform.operators.frame import FIRST_NV12, PIXEL_BYTES, PIXEL_FORMATS, Layout, colour_matrix
from trt_deform.runtime.tensors import contiguous, gpu_interface

if TYPE_CHECKING:
    from trt_deform.runtime.interfaces import Input

_REVERSED = {"rgb": "bgr", "bgr": "rgb"}


class GpuView(NamedTuple):
    """As much of an array as can be known without reading it."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, interface: Mapping[str, Any]) -> GpuView:
        shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
        strides = interface.get("strides") or [
            math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))
        ]
        return cls(int(interface["data"][0]), shape, tuple(strides), dtype)


class Frame:
    """A frame with its pixel format, for `Detector`. It refers to `data`, and copies nothing.

    Args:
        data: uint8 on the host or the GPU: [H, W, 3] for "rgb" and "bgr", [H, W, 4] for "rgba" and
            "bgra", [H, W] for "grey" and [H * 3 / 2, W] for NV12. With `size`, any flat buffer.
        format: one of those five, or "nv12-bt601", "nv12-bt709", "nv12-bt601-full" or
            "nv12-bt709-full". A fourth byte is ignored. NV12 has the limited range unless "full".
        size: the height and the width of the frame in a flat buffer.
        pitch: the bytes from one of its rows to the next, if there is padding.
        chroma: the byte at which its NV12 chroma starts, if that is not `pitch * height`.

    Attributes:
        data: as given.
        size: the height and the width in pixels.

    Example:
        >>> found = detector(Frame(array, "nv12-bt709"))
        >>> padded = Frame(buffer, "nv12-bt601", size=(1080, 1920), pitch=2048, chroma=2048 * 1088)
    """

    def __init__(
        self,
        data: Input | bytes | bytearray | memoryview,
        format: str,
        *,
        size: Sequence[int] | None = None,
        pitch: int | None = None,
        chroma: int | None = None,
    ) -> None:
        if not isinstance(format, str) or format not in PIXEL_FORMATS:
            raise InputError(
                f"{format!r} is not a pixel format.", f"Give one of {', '.join(PIXEL_FORMATS)}."
            )
        self.data, self._format = data, format
        #: On the host, each plane's rows, which `layout` then gives only a size and a format.
        self.planes: list[np.ndarray] = []
        #: On the GPU, where `layout` starts, and how many bytes from there are the caller's.
        self.address = self.length = 0
        interface = gpu_interface(data, "the frame")
        array = GpuView.of(interface) if interface else _on_host(data)
        if size is not None:
            self._from_bytes(array, _stated(format, size, pitch, chroma), pitch, chroma)
        elif pitch is not None or chroma is not None:
            raise InputError(
                "`pitch` and `chroma` describe a flat buffer, and its `size` is not given.",
                "Add size=(height, width), or leave them out: an array has its own strides.",
            )
        else:
            self._from_array(array)
        self.size = self.layout.height, self.layout.width

    def __repr__(self) -> str:
        return f"Frame({spell(self.size)}, {self._format!r})"

    def _from_bytes(
        self, array: np.ndarray | GpuView, layout: Layout, pitch: int | None, chroma: int | None
    ) -> None:
        if array.dtype.kind not in "iuS":
            raise not_bytes(f"holds {array.dtype}")
        if not contiguous(array.shape, array.strides, array.dtype.itemsize):
            raise InputError(
                "The frame's buffer is not contiguous.", "Pass all of it, or leave `size` out."
            )
        length = math.prod(array.shape) * array.dtype.itemsize
        _check_length(layout, length, pitch, chroma)
        self.layout = layout
        if isinstance(array, GpuView):
            self.address, self.length = array.address, length
            return

        def plane(start: int, rows: int, columns: int) -> np.ndarray:
            return np.ndarray((rows, columns), np.uint8, array.data, start, (layout.pitch, 1))

        self.planes = [plane(0, layout.height, layout.width * PIXEL_BYTES[layout.format])]
        if layout.format >= FIRST_NV12:
            self.planes.append(plane(layout.chroma, (layout.height + 1) // 2, layout.row_bytes))

    def _from_array(self, array: np.ndarray | GpuView) -> None:
        if array.dtype != np.uint8:
            raise not_bytes(f"holds {array.dtype}")
        format = PIXEL_FORMATS.index(self._format)
        shape, strides = picture_axes(array.shape), picture_axes(array.strides)
        is_nv12 = format >= FIRST_NV12
        if len(shape) != 3 or shape[2] != PIXEL_BYTES[format] or 0 in shape:
            raise _wrong_shape(array.shape, format)
        if is_nv12 and (shape[0] % 3 or shape[1] % 2):
            raise _wrong_shape(array.shape, format)
        if len(array.shape) == 4 and array.shape[0] != 1:
            raise _wrong_shape(array.shape, format)
        rows, width, _ = shape
        height = rows // 3 * 2 if is_nv12 else rows
        run = _run_of_bytes(shape, strides, format)
        layout = Layout(height, width, run.format if run else format, 0)
        pitch = strides[0] if rows > 1 else layout.row_bytes
        self.layout = layout._replace(pitch=pitch, chroma=pitch * height * is_nv12)
        if isinstance(array, GpuView):
            if run is None or pitch < layout.row_bytes:
                raise InputError(
                    f"The frame on the GPU is not contiguous along its rows: its shape is "
                    f"{spell(array.shape)} and its strides are {array.strides}.",
                    "Make it contiguous on the GPU first.",
                )
            self.address = array.address + run.start
            self.length = pitch * (rows - 1) + run.length
            return
        plane = array.reshape(shape)
        if run:
            plane = as_strided(plane[..., -run.start :], (rows, run.length), (pitch, 1))
        self.planes = [plane[:height], plane[height:]] if is_nv12 else [plane]

    def colours(self, order: str) -> np.ndarray:
        """[H, W, 3] of a host frame: a view of its bytes, or floats from NV12."""
        height, width, format, *_ = self.layout
        first = self.planes[0]
        if format >= FIRST_NV12:
            pairs = self.planes[1].reshape(len(self.planes[1]), -1, 2)
            pairs = pairs.repeat(2, 0).repeat(2, 1)[:height, :width]
            matrix = colour_matrix(format)[:: -1 if order == "bgr" else 1].astype(np.float32)
            samples = np.dstack([first, pairs]).astype(np.float32)
            return np.asarray((samples @ matrix[:, :3].T + matrix[:, 3]).clip(0, 255))
        if first.ndim == 2:
            step = PIXEL_BYTES[format]
            first = as_strided(first, (height, width, min(step, 3)), (first.strides[0], step, 1))
        pixels = np.broadcast_to(first[..., :3], (height, width, 3))
        return pixels[..., ::-1] if PIXEL_FORMATS[format][:3] == _REVERSED[order] else pixels


class _Run(NamedTuple):
    """An array's row as consecutive bytes, which start so far from its first element."""

    format: int
    start: int
    length: int


def _run_of_bytes(shape: Shape, strides: Shape, format: int) -> _Run | None:
    """Reversed colours are the other order's, and three bytes of every four are RGBA's."""
    (_, width, channels), (_, step, within) = shape, strides
    if channels == 1:
        return _Run(format, 0, width) if step == 1 or width == 1 else None
    if step not in (3, 4) or within not in (1, -1):
        return None
    order = PIXEL_FORMATS[format][:3]
    name = (order if within == 1 else _REVERSED[order]) + "a" * (step == 4)
    lacks_last = step == 4 and (channels == 3 or within == -1)
    return _Run(PIXEL_FORMATS.index(name), 0 if within == 1 else -2, width * step - lacks_last)


def picture_axes(sizes: Shape) -> Shape:
    """A shape or its strides, without a batch axis and with an axis of channels."""
    return sizes[1:] if len(sizes) == 4 else (*sizes, 1) if len(sizes) == 2 else sizes


def _on_host(data: Any) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return data
    try:
        return np.asarray(memoryview(data))
    except (TypeError, ValueError):
        return host_array(data)


def host_array(value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The frame is not an array: {error}") from error
    if not array.ndim:
        raise not_bytes(f"is {type(value).__name__}")
    return array


def _stated(format: str, size: Sequence[int], pitch: int | None, chroma: int | None) -> Layout:
    try:
        height, width = map(operator.index, size)
        pitch, chroma = (None if n is None else operator.index(n) for n in (pitch, chroma))
        if min(height, width) < 1:
            raise ValueError
    except (TypeError, ValueError):
        raise InputError(
            f"A frame cannot have size={size!r}, pitch={pitch!r} and chroma={chroma!r}.",
            "Give size=(height, width), and the others in bytes, all as whole numbers above 0.",
        ) from None
    layout = Layout(height, width, PIXEL_FORMATS.index(format), 0)
    if pitch is not None and pitch < layout.row_bytes:
        raise InputError(
            f"The pitch {pitch} is less than the {layout.row_bytes} bytes of a row of {width} "
            f"{format} pixels.",
            "Give the pitch in bytes, and the size as (height, width).",
        )
    pitch = pitch or layout.row_bytes
    if layout.format < FIRST_NV12:
        if chroma:
            raise InputError(f"Only NV12 has chroma of its own, not {format}.", "Leave it out.")
        return layout._replace(pitch=pitch if height > 1 else layout.row_bytes)
    if chroma is not None and chroma < pitch * (height - 1) + width:
        raise InputError(
            f"The chroma cannot start at byte {chroma}, before the end of {height} rows of luma.",
            f"Give its offset in bytes, such as {pitch * height}.",
        )
    step = pitch if height > 1 else layout.row_bytes
    return layout._replace(pitch=step, chroma=pitch * height if chroma is None else chroma)


def _check_length(layout: Layout, length: int, pitch: int | None, chroma: int | None) -> None:
    """Padding that is there and not stated would give a sheared or discoloured picture."""
    spare, name = length - layout.end, PIXEL_FORMATS[layout.format]
    if spare < 0:
        remedy = "Check the format, the size, and any pitch and chroma."
    elif spare and pitch is None:
        remedy = f"State the bytes from one row to the next: pitch={layout.pitch} if none is spare."
    elif layout.format >= FIRST_NV12 and chroma is None and spare >= (pitch or math.inf):
        remedy = f"State where the chroma starts: chroma={layout.chroma} if right after the luma."
    else:
        return
    raise InputError(
        f"The buffer has {length:,} bytes, and {spell(layout[:2])} {name} pixels with a pitch of "
        f"{layout.pitch} take {layout.end:,}.",
        remedy,
    )


def not_bytes(kind: str) -> InputError:
    return InputError(
        f"The frame {kind}; expected an array of uint8.",
        "Pass the pixels as they are, from 0 to 255: the detector scales them itself.",
    )


def _wrong_shape(shape: Shape, format: int) -> InputError:
    expected = "height x width" + f" x {PIXEL_BYTES[format]}" * (PIXEL_BYTES[format] > 1)
    if format >= FIRST_NV12:
        expected = "(height * 3 / 2) x width, with an even height and width"
    return InputError(
        f"The frame has shape {spell(shape)}; expected {expected} for {PIXEL_FORMATS[format]}.",
        "Check the format. For a flat buffer, give size=(height, width).",
    )
