"""A whole detector's calibration inputs: frames at their own sizes, in its batches."""

from __future__ import annotations

from pathlib import Path
from typing import Callable, Iterator

import numpy as np
import onnx

from trt_deform.errors import InputError
from trt_deform.formats import feeds, images
from trt_deform.formats.detector import INPUT, Description
from trt_deform.formats.frames import inputs_for
from trt_deform.operators.limits import MAX_FRAME_SIDE
from trt_deform_export.graph.detector import batches

from .samples import Arrays, Calibration, Samples


class Frames(Samples):
    """Each of `given` is one frame, and each item the least batch that the detector takes."""

    def __init__(
        self, model: onnx.ModelProto, config: Description, scratch: Path, progress: bool
    ) -> None:
        super().__init__(model, {}, images.Preprocessing(), scratch, progress)
        self._config, self._size = config, batches.rule_of(model).smallest
        self._slots = {INPUT: feeds.Slot((-1, -1, -1, 3), np.dtype(config.frame_type))}
        self._reader = feeds.Reader(self._slots, images.Preprocessing())
        self._batches: list[list[int]] = []

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, index: int) -> Arrays:
        return inputs_for([self.given(n)[INPUT][0] for n in self._batches[index]], self._config)

    def add(self, given: Calibration) -> None:
        super().add(given)
        mixes = self._config.packed or self._size == 1
        kinds = (mixes or self.given(number)[INPUT].shape for number in range(self.count))
        self._batches = batches.grouped(kinds, self._size)

    def _add_image(self, path: Path, page: int, as_inputs: Callable[[], Arrays]) -> None:
        step = -1 if self._config.frame_order == "bgr" else 1
        self._loaders.append(lambda: {INPUT: images.frame(path, page=page)[None, ..., ::step]})

    def _split(self, found: Arrays) -> Iterator[tuple[str, np.ndarray]]:
        shape = found[INPUT].shape if INPUT in found else ()
        if len(shape) < 3 or shape[-1] != 3 or not all(0 < n <= MAX_FRAME_SIDE for n in shape[-3:]):
            raise InputError(
                f"A whole detector cannot be calibrated on a {INPUT!r} of shape {shape}.",
                "Give images, or frames of height x width x 3 or stacks of such, with sides up "
                f"to {MAX_FRAME_SIDE}.",
            )
        yield INPUT, found[INPUT].reshape(-1, 1, *shape[-3:])
