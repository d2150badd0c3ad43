"""How frames become a whole detector's inputs: as raw bytes, or as pictures of one size."""

from __future__ import annotations

import logging
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence, Union, cast, final

import numpy as np

from trt_deform.errors import InputError
from trt_deform.files import quoted
from trt_deform.formats import engine_file, images
from trt_deform.formats.detector import INPUT, LAYOUT
from trt_deform.formats.frames import words_for
from trt_deform.formats.shapes import Shape, spell, spell_range
from trt_deform.formats.size_rules import Rule
from trt_deform.operators.frame import FIRST_NV12, PIXEL_FORMATS, Layout
from trt_deform.operators.limits import MAX_FRAME_SIDE
from trt_deform.runtime.gathering import Gathered, Piece
from trt_deform.runtime.memory import ALIGNMENT
from trt_deform.runtime.tensors import GpuArray, TensorSpec, gpu_interface

from .frame import Frame, GpuView, host_array, not_bytes, picture_axes

if TYPE_CHECKING:
    from PIL.Image import Image

    from trt_deform.runtime.interfaces import Input

    FrameLike = Union[Frame, Input, Image, "Prepared"]

#: The frame kernel is fastest where every row starts at a multiple of this many bytes.
_ROW_ALIGNMENT = 8
_BYTE = np.dtype(np.uint8)
_log = logging.getLogger("trt_deform")


@final
class Prepared(NamedTuple):
    """A frame that the model takes. Frames of one `kind` can share a batch."""

    kind: Shape
    layout: Layout
    #: Each one's offset is from the start of the frame's slot.
    pieces: Sequence[Piece]
    #: The frame as given, which keeps its memory alive.
    frame: Frame | Input
    #: If it had to be resized, the factors that undo that in a box.
    scale: np.ndarray | None = None

    @property
    def size(self) -> Shape:
        """The height and the width of the frame as it was given."""
        if self.scale is None:
            return self.layout[:2]
        return tuple(np.rint(self.scale[1::-1] * self.layout[:2]).astype(int).tolist())


class Feeder(ABC):
    """`spec` is that of the input `frame`. Any thread may call a feeder."""

    def __init__(
        self, spec: TensorSpec, order: str, stretches: bool, path: Path, on_cpu: bool
    ) -> None:
        self._spec, self._order, self._stretches = spec, order, stretches
        self._path, self._on_cpu = path, on_cpu
        self._least, _, self.batch = (shape[0] for shape in spec.range)
        self._rule, self._warned = spec.rules.get(0, Rule()), False

    @abstractmethod
    def inputs(self, frames: Sequence[Prepared]) -> dict[str, Gathered | np.ndarray]:
        """For up to `batch` frames of one kind."""

    @abstractmethod
    def _from_frame(self, frame: Frame) -> Prepared: ...

    def _from_floats(self, value: Input, array: np.ndarray | GpuView) -> Prepared:
        raise not_bytes(f"holds {array.dtype}")

    def prepare(self, value: FrameLike) -> Prepared:
        if type(value) is Prepared:
            return value
        if hasattr(value, "getbands"):  # Pillow's, which knows its own colours
            value = Frame(images.pixels_of(cast("Image", value)), "rgb")
        data: Any = value.data if isinstance(value, Frame) else value
        interface = gpu_interface(data, "the frame")
        if interface and self._on_cpu:
            raise InputError(
                f"The frame is on the GPU, and {self._path} runs on the CPU.",
                "Copy the frame to the host, or use an engine.",
            )
        if isinstance(value, Frame):
            return self._from_frame(value)
        data = data if interface else host_array(data)
        array: np.ndarray | GpuView = GpuView.of(interface) if interface else data
        if array.dtype != _BYTE and not array.dtype == self._spec.dtype == np.float32:
            raise not_bytes(f"holds {array.dtype}")
        shape = picture_axes(array.shape)
        formats = {1: "grey", 3: self._order, 4: self._order + "a"}
        several = len(array.shape) == 4 and array.shape[0] != 1
        if len(shape) != 3 or shape[2] not in formats or 0 in shape or several:
            raise InputError(
                f"The frame has shape {spell(array.shape)}; expected height x width x 3.",
                "Pass one frame or a list of them, each with its colours on the last axis. Wrap "
                "NV12 or flat bytes in a `Frame`.",
            )
        if array.dtype != _BYTE:
            return self._from_floats(data, array)
        return self._from_frame(Frame(data, formats[shape[2]]))

    def _slots(self, count: int) -> int:
        """The least batch that the model takes and that holds so many frames."""
        return self._rule.fitted(max(count, self._least))

    def _resized(
        self, pixels: np.ndarray, size: Shape, refusal: InputError
    ) -> tuple[np.ndarray, np.ndarray]:
        """The pixels at `size`, and the factors that undo that in a box."""
        if not self._warned:
            self._warned = True
            _log.warning(
                "%s Such frames are first resized on the CPU. %s", refusal.cause, refusal.remedy
            )
        return images.resized(pixels, size), np.tile(np.divide(pixels.shape[:2], size)[::-1], 2)

    def _out_of_range(self, cause: str, low: Shape | None, high: Shape) -> InputError:
        """`low` and `high` are the frames, N x H x W x 3, of a model that would take it."""
        if max(high[1:3]) > MAX_FRAME_SIDE:
            return InputError(cause, f"Resize it: no side may exceed {MAX_FRAME_SIDE} pixels.")
        if self._on_cpu:
            return InputError(cause, f"Resize it, or export with `--max-frame {spell(high[1:3])}`.")
        record = engine_file.read_record(self._path)
        model = self._path.parent / record.onnx if record else self._path.with_suffix(".onnx")
        smallest = f" --min-shapes {spell(low)}" if low else ""
        return InputError(
            cause,
            f"Build for it with `trt-deform build {quoted(model)}{smallest} "
            f"--max-shapes {spell(high)}`.",
        )


class PackedFeeder(Feeder):
    """For a model that reads each frame's own bytes by its layout."""

    #: The most words that a frame has needed. Slots keep that size, and so the CUDA graph stays.
    _words = 0

    @property
    def _capacity(self) -> int:
        return 4 * self._spec.range[2][1]

    def _fits(self, layout: Layout) -> bool:
        return max(layout[:2]) <= MAX_FRAME_SIDE and layout.end <= self._capacity

    def _from_frame(self, frame: Frame) -> Prepared:
        if not frame.planes:
            return self._from_gpu(frame)
        for alignment in (_ROW_ALIGNMENT, 1):
            pitch = -(-frame.layout.row_bytes // alignment) * alignment
            chroma = pitch * frame.layout.height * (len(frame.planes) - 1)
            layout = Layout(*frame.layout[:3], pitch, chroma)
            if self._fits(layout):
                pieces = [Piece(at, rows, pitch) for at, rows in zip((0, chroma), frame.planes)]
                return Prepared((), layout, pieces, frame)
        refusal, pixels = self._too_large(layout), self._capacity // 3
        factor = min(math.sqrt(pixels / math.prod(frame.size)), MAX_FRAME_SIDE / max(frame.size), 1)
        height, width = (int(side * factor) for side in frame.size)
        if not height * width:
            raise refusal
        resized, scale = self._resized(frame.colours("rgb"), (height, width), refusal)
        return self._from_frame(Frame(resized, "rgb"))._replace(scale=scale)

    def _from_gpu(self, frame: Frame) -> Prepared:
        layout = frame.layout
        if not self._fits(layout):
            raise self._too_large(layout)
        planes = [(0, min(layout.end, frame.length))]
        if layout.format >= FIRST_NV12 and layout.chroma > layout.pitch * layout.height:
            planes = [(0, layout.pitch * layout.height), (layout.chroma, layout.end)]
        stream = _stream_of(frame.data)
        pieces = [
            Piece(start, GpuArray(frame.address + start, end - start, (), stream))
            for start, end in planes
        ]
        return Prepared((), layout, pieces, frame)

    def _too_large(self, layout: Layout) -> InputError:
        width = max(layout.width, -(-layout.end // (4 * layout.height)))
        return self._out_of_range(
            f"The frame is {spell(layout[:2])} {PIXEL_FORMATS[layout.format]}, in {layout.end:,} "
            f"bytes, and {self._path} takes up to {self._capacity:,} bytes and "
            f"{MAX_FRAME_SIDE} pixels a side.",
            None,
            (self.batch, layout.height, width, 3),
        )

    def inputs(self, frames: Sequence[Prepared]) -> dict[str, Gathered | np.ndarray]:
        slots = self._slots(len(frames))
        empty = [Layout(0, 0, 0, 0)] * (slots - len(frames))
        layouts = np.array([each.layout for each in frames] + empty, np.int32)
        data = self._in_place(frames[0]) if slots == 1 else None
        if data is None:
            (_, least), _, (_, most) = self._spec.range
            needed = words_for(max(each.layout.end for each in frames))
            self._words = words = min(max(needed, least, self._words), most)
            data = Gathered((slots, words), _BYTE, _in_slots(frames, 4 * words))
        return {INPUT: data, LAYOUT: layouts}

    def _in_place(self, prepared: Prepared) -> Gathered | None:
        """A frame on the GPU as the whole input, if that claims no byte beyond the caller's."""
        frame, first = cast(Frame, prepared.frame), prepared.pieces[0].source
        if type(first) is not GpuArray or frame.address % ALIGNMENT:
            return None
        (_, least), _, (_, most) = self._spec.range
        words = min(words_for(frame.layout.end), frame.length // 4, most)
        if words < least or 4 * words < frame.layout.end:
            return None
        return Gathered((1, words), _BYTE, [Piece(0, first._replace(size=4 * words))])


class PictureFeeder(Feeder):
    """For a model that takes N x H x W x 3: one for floats, or one of version 1."""

    def _from_frame(self, frame: Frame) -> Prepared:
        if frame.planes:
            pixels = frame.colours(self._order)
            if pixels.dtype != _BYTE and self._spec.dtype == _BYTE:
                pixels = np.rint(pixels)
            return self._from_host(pixels)
        height, width, format, pitch, _ = frame.layout
        if self._spec.dtype != _BYTE or PIXEL_FORMATS[format] != self._order:
            raise self._not_converted(f"uint8 {PIXEL_FORMATS[format]}")
        if pitch != 3 * width:
            raise self._not_converted("not contiguous")
        array = GpuArray(frame.address, height * pitch, (height, width), _stream_of(frame.data))
        return self._from_gpu(array, frame)

    def _from_floats(self, value: Input, array: np.ndarray | GpuView) -> Prepared:
        shape = picture_axes(array.shape)
        if isinstance(array, GpuView):
            if shape[2] != 3:
                raise self._not_converted(spell(shape))
            checked = cast(GpuArray, self._spec.gpu_array(value))
            return self._from_gpu(checked._replace(shape=shape[:2]), value)
        pixels = array.reshape(shape)[..., :3]
        if _is_scaled(pixels):
            raise InputError(
                "The frame's values are not from 0 to 255: it has been scaled or normalised.",
                "Pass the pixels as they are: the detector scales them itself.",
            )
        return self._from_host(np.broadcast_to(pixels, (*shape[:2], 3)))

    def _not_converted(self, kind: str) -> InputError:
        return InputError(
            f"The frame on the GPU is {kind}, and {self._path} takes only contiguous "
            f"{self._spec.dtype} {self._order} frames there.",
            "Convert it on the GPU, or pass it on the host. A detector that this release exports "
            "for uint8 frames reads every format.",
        )

    def _from_gpu(self, array: GpuArray, frame: Frame | Input) -> Prepared:
        if not self._fits(array.shape):
            raise self._wrong_size(array.shape)
        return _picture(array, frame)

    def _from_host(self, pixels: np.ndarray) -> Prepared:
        size = pixels.shape[:2]
        if self._fits(size):
            return _picture(pixels, pixels)
        resized, scale = self._resized(pixels, self._nearest_size(size), self._wrong_size(size))
        return _picture(resized, resized)._replace(scale=scale)

    def _fits(self, size: Shape) -> bool:
        return self._spec.fits((self.batch, *size, 3))

    def _nearest_size(self, size: Shape) -> Shape:
        """A size in range, of the same proportions unless the model stretches frames anyway."""
        low, _, high = np.array(self._spec.range)[:, 1:3]
        least, most = max(low / size), min(high / size)
        if self._stretches:
            return tuple(np.clip(size, low, high).tolist())
        if least > most:
            raise self._wrong_size(size)
        return tuple(np.rint(np.multiply(size, np.clip(1, least, most))).astype(int).tolist())

    def _wrong_size(self, size: Shape) -> InputError:
        (smallest, _, largest), shape = self._spec.range, (self._least, *size, 3)
        return self._out_of_range(
            f"The frame is {spell((1, *size, 3))}, and {self._path} takes "
            f"{spell_range(self._spec.range)}.",
            tuple(map(min, smallest, shape)),
            tuple(map(max, largest, shape)),
        )

    def inputs(self, frames: Sequence[Prepared]) -> dict[str, Gathered | np.ndarray]:
        shape, dtype = (self._slots(len(frames)), *frames[0].kind, 3), self._spec.dtype
        step = math.prod(shape[1:]) * dtype.itemsize
        return {INPUT: Gathered(shape, dtype, _in_slots(frames, step))}


def _picture(array: np.ndarray | GpuArray, frame: Frame | Input) -> Prepared:
    height, width = array.shape[:2]
    return Prepared((height, width), Layout(height, width, 0, 0), [Piece(0, array)], frame)


def _in_slots(frames: Sequence[Prepared], step: int) -> list[Piece]:
    return [
        Piece(slot * step + offset, source, pitch)
        for slot, frame in enumerate(frames)
        for offset, source, pitch in frame.pieces
    ]


def _stream_of(data: object) -> int | None:
    """Read at each call: a Frame may outlive the work that first filled its array."""
    interface = gpu_interface(data, "the frame")
    return interface.get("stream") if interface else None


def _is_scaled(frame: np.ndarray) -> bool:
    """By a few thousand of its pixels. Bicubic resizing may leave some a little out of range."""
    sample = frame[:: len(frame) // 64 + 1, :: frame.shape[1] // 64 + 1]
    low, high = sample.min(), sample.max()
    if low < 0 and high < 8:
        return True
    return not high < 512 or (high <= 1 and bool((sample % 1).any()))
