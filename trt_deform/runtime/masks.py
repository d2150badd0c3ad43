"""A detector's masks, made on the GPU behind its engine and written straight to the host."""

from __future__ import annotations

import os
import weakref
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.formats.detector import COEFFICIENTS, MASK_OUTPUTS, PROTOTYPES, Description
from trt_deform.formats.masks import WINDOW_FIELDS, PackedMasks, words_used
from trt_deform.formats.shapes import Shape, spell
from trt_deform.library import abi
from trt_deform.library.masks import Masks
from trt_deform.system import driver

from .memory import Buffer, Gpu
from .tensors import GpuArray, TensorSpec

#: The most that one frame's masks may take as bits.
MAX_BYTES = 1 << 30
#: Room is made for this many masks and words of a frame at first, and grows when one needs more.
_FIRST_MASKS, _FIRST_WORDS = 32, 1 << 18
#: More words than this take longer to copy than the kernels to run, so their memory is lent.
_MOST_COPIED = 1 << 15
#: Pinned memory is scarce: while a caller holds this many buffers, results are copied.
_MOST_LENT = 2
#: The fields of TdMasks that point into the engine's outputs.
_READS = {
    "prototypes": PROTOTYPES,
    "coefficients": COEFFICIENTS,
    **{name: name for name in ("boxes", "scores", "count")},
}
_WORD = np.dtype(np.uint32)
_borrowers: weakref.WeakSet[PackedMasks] = weakref.WeakSet()


class Sizes(NamedTuple):
    """Of a frame as the engine gets it, and of its masks."""

    frame: Shape
    pixels: Shape


def kept(outputs: Mapping[str, np.ndarray], slot: int, threshold: float) -> int:
    """How many of a frame's rows reach the threshold, compared as the kernels do."""
    scores = outputs["scores"][slot, : max(outputs["count"].item(slot), 0)]
    return int(np.count_nonzero(scores >= np.float32(threshold)))


class _Loan:
    """A pinned buffer's words. Every array that is made from them keeps this alive."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self.__array_interface__ = buffer.view((buffer.size // 4,), _WORD).__array_interface__


class MaskMaker:
    """One engine's. It is used only inside that engine's calls, which take turns."""

    def __init__(
        self, gpu: Gpu, library: abi.Library, config: Description, outputs: Mapping[str, TensorSpec]
    ) -> None:
        self._gpu, self._library, self._config = gpu, library, config
        self._dtype = outputs[PROTOTYPES].dtype
        self._most, self._words = _FIRST_MASKS, _FIRST_WORDS
        self._workspace: Buffer | None = None
        self._loans: dict[Buffer, weakref.ref[_Loan] | None] = {}

    def enqueue(
        self, tensors: Mapping[str, GpuArray], sizes: Sequence[Sizes], threshold: float, stream: int
    ) -> Buffer:
        """Gives the pinned buffer in which each frame will have its windows, then its words."""
        _, rows, channels = tensors[COEFFICIENTS].shape
        if (channels, rows) != (tensors[PROTOTYPES].shape[1], tensors["scores"].shape[1]):
            shapes = ", ".join(f"{n} {spell(tensors[n].shape)}" for n in ("scores", *MASK_OUTPUTS))
            raise InputError(f"The model's outputs do not go together: {shapes}.", "Export again.")
        call = Masks.of(self._config, tensors[PROTOTYPES].shape[1:], self._dtype)
        call.most, call.word_capacity = min(self._most, rows), self._words
        call.threshold, call.frame = threshold, sizes[0].frame
        needed = call.workspace_bytes(self._library)
        if self._workspace is None or self._workspace.size < needed:
            self._workspace = Buffer(self._gpu, needed)
        call.workspace = self._workspace.address
        buffer = self._free_buffer(4 * self._step * len(sizes))
        for slot, (call.frame, call.pixels) in enumerate(sizes):
            for field, name in _READS.items():
                address, size, shape, _ = tensors[name]
                setattr(call, field, address + slot * size // shape[0])
            call.windows = buffer.address + 4 * self._step * slot
            call.words = call.windows + 4 * self._header
            call.enqueue(self._library, stream)
        return buffer

    @property
    def _header(self) -> int:
        """The words of a frame's windows."""
        return 2 * WINDOW_FIELDS * self._most

    @property
    def _step(self) -> int:
        return self._header + self._words

    def _lent(self) -> list[Buffer]:
        return [buffer for buffer, loan in self._loans.items() if loan and loan()]

    def _free_buffer(self, size: int) -> Buffer:
        for buffer in self._loans.keys() - self._lent():
            if buffer.size >= size:
                return buffer
            del self._loans[buffer]
        buffer = Buffer(self._gpu, size, pinned=True)
        self._loans[buffer] = None
        return buffer

    def collect(
        self, buffer: Buffer, sizes: Sequence[Sizes], counts: Sequence[int]
    ) -> list[PackedMasks] | None:
        """Once the stream has finished. None if there was too little room, which it then makes."""
        if max(counts) > self._most:
            self._most = _grown(max(counts))
            return None
        loan = _Loan(buffer)
        words, found, lends = np.asarray(loan), [], len(self._lent()) < _MOST_LENT
        for slot, (size, count) in enumerate(zip(sizes, counts)):
            own = words[slot * self._step :]
            table = own[: 2 * WINDOW_FIELDS * count].view(np.int64).reshape(-1, WINDOW_FIELDS)
            used = words_used(table)
            if used > self._words:
                _check_size(count, size.pixels, 4 * used)
                self._words = _grown(used)
                return None
            found.append(PackedMasks(size.pixels, table.copy(), own[self._header :][:used]))
            if lends and used > _MOST_COPIED:
                self._loans[buffer] = weakref.ref(loan)
                _borrowers.add(found[-1])
            else:
                found[-1].words = found[-1].words.copy()
        return found

    def release(self) -> None:
        """What is lent stays valid."""
        self._workspace, self._loans = None, {}


class MaskRun:
    """The masks of one call, as the engine's sequel. `found` has them once it has returned.

    With no sizes it makes none, and still keeps the prototypes from being copied.
    """

    reads = MASK_OUTPUTS

    def __init__(self, maker: MaskMaker, sizes: Sequence[Sizes], threshold: float) -> None:
        self._maker, self._sizes, self._threshold = maker, sizes, threshold
        self.found: list[PackedMasks] = []

    def enqueue(self, tensors: Mapping[str, GpuArray], stream: int) -> None:
        self._tensors, self._stream = tensors, stream
        if self._sizes:
            self._buffer = self._maker.enqueue(tensors, self._sizes, self._threshold, stream)

    def finish(self, outputs: Mapping[str, Any]) -> None:
        if not self._sizes:
            return
        counts = [kept(outputs, slot, self._threshold) for slot in range(len(self._sizes))]
        while (found := self._maker.collect(self._buffer, self._sizes, counts)) is None:
            self.enqueue(self._tensors, self._stream)
            driver.synchronize(self._stream)
        self.found = found


def _grown(needed: int) -> int:
    """With some to spare. A multiple of 32 keeps every mask's words aligned."""
    return -(-needed * 5 // 128) * 32


def _check_size(count: int, pixels: Shape, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"The {count} masks of a frame of {spell(pixels)} take {size:,} bytes; the limit is "
            f"{MAX_BYTES:,}.",
            "Raise the detector's threshold, or give it smaller frames.",
        )


def _end_loans() -> None:
    """A forked child does not get its own copy of pinned memory."""
    for masks in list(_borrowers):
        masks.words = masks.words.copy()
        _borrowers.discard(masks)


os.register_at_fork(before=_end_loans)
