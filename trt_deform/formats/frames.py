"""A batch of frames as a whole detector's input tensors, and back."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import numpy as np

from trt_deform.errors import InputError
from trt_deform.operators.frame import PIXEL_FORMATS, Layout

from .detector import INPUT, LAYOUT, OUTPUTS, Description


def is_whole(inputs: Collection[str], outputs: Collection[str]) -> bool:
    """Whether a model with these tensors is a whole detector."""
    return set(inputs) - {LAYOUT} == {INPUT} and set(outputs) >= set(OUTPUTS)


def is_packed(inputs: Collection[str], outputs: Collection[str]) -> bool:
    return LAYOUT in inputs and is_whole(inputs, outputs)


def picture_refusal(model: object) -> InputError:
    """For a picture that is given as a packed model's tensor."""
    return InputError(
        f"{model} does not take a picture as its tensor {INPUT!r}. It takes each frame's bytes as "
        f"INT32 words, N x words, and their layouts in {LAYOUT!r}.",
        "Give pictures to `trt_deform.Detector`, or to `trt-deform run` with no NAME= and no .npz "
        "or .npy output. docs/detection.md describes the tensors.",
    )


def words_for(size: int) -> int:
    """The words that hold so many bytes. A multiple of 4 keeps each frame of a batch aligned."""
    return 4 * max(-(-size // 16), 1)


def inputs_for(frames: Sequence[np.ndarray], description: Description) -> dict[str, np.ndarray]:
    """From frames [H, W, 3] in the detector's `frame_order`; of one size, unless it is packed."""
    if not description.packed:
        return {INPUT: np.stack(frames).astype(description.frame_type, copy=False)}
    return packed(frames, description.frame_order)


def packed(frames: Sequence[np.ndarray], order: str, least_words: int = 0) -> dict[str, np.ndarray]:
    words = max(words_for(max(frame.size for frame in frames)), least_words)
    data = np.zeros((len(frames), 4 * words), np.uint8)
    for slot, frame in zip(data, frames):
        slot[: frame.size].reshape(frame.shape)[...] = frame
    format = PIXEL_FORMATS.index(order)
    layouts = [Layout(len(frame), frame.shape[1], format, frame[0].size) for frame in frames]
    return {INPUT: data.view("<i4"), LAYOUT: np.array(layouts, np.int32)}


def frames_in(inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The reverse of `inputs_for`."""
    if LAYOUT not in inputs:
        return list(inputs[INPUT])
    slots = zip(np.ascontiguousarray(inputs[INPUT]).view(np.uint8), inputs[LAYOUT].tolist())
    return [Layout(*layout).samples(data) for data, layout in slots]


def nearest(picture: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """The picture at another height and width, with pixels repeated or left out."""
    y, x = (np.arange(new) * old // new for old, new in zip(picture.shape, size))
    return picture[y[:, None], x]


def sizes_in(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """[N, 2]: each frame's height and width."""
    if LAYOUT in inputs:
        return np.asarray(inputs[LAYOUT][:, :2])
    return np.tile(inputs[INPUT].shape[1:3], (len(inputs[INPUT]), 1))
